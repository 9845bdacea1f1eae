/* What seams.c needs of the model. The runtime's inner headers are C that no C++ compiler takes. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

/* Whoever connects to `outer` reaches the socket that listens at `inner`. */
void model_forward_endpoint(const char *outer, const char *inner);
void model_count_vote_message(void);
/* The calling thread reads and writes so many bytes of host memory. */
void model_pass_over_host_memory(double bytes);

#ifdef __cplusplus
}
#endif
