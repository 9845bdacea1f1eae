#include "actors/sequencer/paths.h"

#include "actors/sequencer/task.h"

static void compare(zc_paths *self, zc_path_message turn, bool is_own) {
    zc_noted_turn *other = &self->turns[turn.position % ZC_COUNT_OF(self->turns)];
    if (!other->is_waiting || other->position != turn.position) {
        *other = (zc_noted_turn){turn.position, turn.signature, true};
        return;
    }
    other->is_waiting = false;
    if (other->signature == turn.signature)
        return;
    const char *axis = zc_mesh_axis_name(zc_axis_of_index(turn.subject));
    int began = self->rank - (is_own == !turn.signature), skipped = 2 * self->rank - 1 - began;
    if (turn.signature && other->signature)
        zc_fault_raise(self->fault, ZC_ERR_USAGE,
                       "ranks %d and %d began collectives of different kinds or sizes on the %s axis; they must take "
                       "one path through the model",
                       self->rank - 1, self->rank, axis);
    else
        zc_fault_raise(self->fault, ZC_ERR_USAGE,
                       "rank %d began a collective on the %s axis where rank %d did something else; they must take one "
                       "path through the model, and read the same sharded weights",
                       began, axis, skipped);
}

void zc_paths_take_turn(zc_paths *self, zc_path_message turn) {
    int span = zc_span_of_index(turn.subject);
    if ((self->rank + 1) % span)
        self->actor->post->send_peer(self->actor->post, 0,
                                     ZC_MESSAGE(PATH, ZC_TO_SEQUENCER, turn.position, turn.subject, turn.signature));
    if (self->rank % span)
        compare(self, turn, true);
}

bool zc_paths_hear(zc_paths *self, zc_path_message turn) {
    if (!zc_mesh_axis_is_in_step(zc_axis_of_index(turn.subject)))
        return false;
    compare(self, turn, false);
    return true;
}
