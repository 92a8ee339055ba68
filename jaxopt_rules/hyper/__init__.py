"""Hyper-parameters: the clock, schedules, minibatch scaling and range checks."""
