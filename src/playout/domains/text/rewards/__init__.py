"""What scores a response: functions, verifiers, classifiers, and reward models with their training."""
