"""A job's variants run side by side, so its failure may be a group of errors."""


def first_of(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
