"""Learning from responses that someone else wrote: SFT and DPO."""
