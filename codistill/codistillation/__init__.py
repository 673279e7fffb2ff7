"""Learning from other teams' predictions. Nothing here knows of BERT."""
