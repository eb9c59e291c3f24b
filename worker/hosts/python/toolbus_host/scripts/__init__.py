"""The built-in tools `run_script` and `python_session`, which run the code that their caller sends."""
