"""The guarantee of McMahan et al. (2018): sampling, clipping, estimators and noise.

Two data sets are neighbours when one is the other with one whole user added. The paper's
symbols are q = `sampling_rate`, S = `clip_norm`, z = `noise_multiplier`, sigma = `noise_std`,
w-hat = `weight_cap`, W = `total_weight` and W_min = `min_total_weight`.

Nothing here logs, touches a file or imports torch, Flower or Ray. Start reading at `round`.
"""
