//! Claims calls, runs their tools and reports the outcomes.
