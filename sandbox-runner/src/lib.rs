//! Runs one program in a fresh Linux sandbox.
