"""The additive model of all inputs, fitted by backfitting, and the coders that use it."""
