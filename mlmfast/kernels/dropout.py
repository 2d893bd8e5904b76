"""What a dropout rate means to a kernel that draws signed 32-bit words."""


def dropout_numbers(rate: float) -> tuple[int, float]:
    """The signed, even threshold that a word must reach, and the factor for the values that survive."""
    return 2 * min(round(rate * 2**31), 2**31 - 1) - 2**31, 1 / (1 - rate) if rate < 1 else 0.0
