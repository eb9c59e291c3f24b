//! Every statement that writes an execution's state. No other module may.
//!
//! Each is one of the changes of `toolbus_core::lifecycle::StateChange`, whose model test drives
//! them in any order. Each raises the row's revision, and whatever was decided at an earlier
//! revision then writes nothing.
//!
//! | Change | Module |
//! |---|---|
//! | The first state | [`insert`] |
//! | `Dispatch`, `Wake` | [`release`] |
//! | `Claim` | [`claims`] |
//! | `Readmit` | [`readmit`] |
//! | `ReceiveCallback` | [`callback`] |
//! | `Apply` | [`steps`] |

pub mod callback;
pub mod claims;
pub mod insert;
pub mod readmit;
pub mod release;
pub mod steps;
