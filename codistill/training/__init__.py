"""The loop, the step and the builders."""
