"""All training code. Only this package imports torch."""
