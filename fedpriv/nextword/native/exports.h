// The C interface that kernel.py loads with ctypes.
#pragma once
#include <new>

#include "trainer.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT Trainer* fedpriv_create(const Shape* shape) { return new Trainer(*shape); }

EXPORT void fedpriv_destroy(Trainer* trainer) { delete trainer; }

// Returns false if memory ran out.
EXPORT bool fedpriv_train_sampled(Trainer* trainer, const Job* job, const Samples* samples) {
    try {
        trainer->train(*job, samples);
        return true;
    } catch (const std::bad_alloc&) {
        return false;
    }
}

EXPORT bool fedpriv_train(Trainer* trainer, const Job* job) {
    return fedpriv_train_sampled(trainer, job, nullptr);
}
