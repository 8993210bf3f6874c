"""Losses and optimiser steps, one file to a paper. They see batches, and know no domain."""
