"""Checkpoints from NVIDIA's, MLPerf's, Preferred Networks' and Google's BERT trainers."""
