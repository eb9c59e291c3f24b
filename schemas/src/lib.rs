//! Messages, manifests, error codes and the state machine of toolbus.
