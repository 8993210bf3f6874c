"""Learners. They see tasks, policies and episodes, and know no domain."""
