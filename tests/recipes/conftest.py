from trainer_run import own_environment  # noqa: F401
