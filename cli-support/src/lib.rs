//! What the commands and the drills share: the options that find a system, its `dev` folder, and
//! printing.

pub mod dev_folder;
#[cfg(target_os = "linux")]
pub mod fleet;
pub mod options;
pub mod output;
