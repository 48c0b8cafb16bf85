"""DeepSpeed: the slots of an engine, under `protect` and under any other framework."""
