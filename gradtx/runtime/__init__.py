"""Running programs: inputs, replay, the reference executor and the custom operator."""
