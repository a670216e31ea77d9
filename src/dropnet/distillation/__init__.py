"""Distillation (Hinton et al., 2015): a student learns a teacher's logits and features."""
