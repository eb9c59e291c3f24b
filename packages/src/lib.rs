//! Resolves conda-forge packages and installs them into a cache.
