//! Why packages or an image could not be pinned or installed, and whether a retry may help.

use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

const MAX_MESSAGE_BYTES: usize = 2000;

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request is wrong, and trying again will not help.
    #[error("`{spec}` is not a usable package: {reason}")]
    BadSpec { spec: String, reason: String },
    /// The request is wrong, and trying again will not help.
    #[error("conda-forge has no set of packages for this request: {0}")]
    Unsatisfiable(String),
    /// The request is wrong, and trying again will not help.
    #[error("there is no set of wheels for this request: {0}")]
    NoWheels(String),
    /// The request is wrong, and trying again will not help.
    #[error("there is no set of npm packages for this request: {0}")]
    NoNpmPackages(String),
    /// The request is wrong, and trying again will not help.
    #[error("the image cannot be used: {0}")]
    BadImage(String),
    #[error("{host}:{port} is not an address that images may be fetched from")]
    Denied { host: String, port: u16 },
    #[error("packages cannot be installed on this system")]
    UnsupportedSystem(#[source] Cause),
    /// A retry may succeed.
    #[error("could not read the package index of conda-forge")]
    Index(#[source] Cause),
    /// A retry may succeed.
    #[error("could not read the index of wheels or of npm packages")]
    WheelIndex(#[source] Cause),
    /// A retry may succeed.
    #[error("could not fetch the image from its registry")]
    Registry(#[source] Cause),
    /// A retry may succeed.
    #[error("could not install the packages")]
    Install(#[source] Cause),
    #[error("could not use {}", path.display())]
    File { path: PathBuf, source: io::Error },
}

impl Error {
    /// Returns whether the network or the disk failed, as opposed to the request being wrong.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Index(_)
            | Self::WheelIndex(_)
            | Self::Registry(_)
            | Self::Install(_)
            | Self::File { .. } => true,
            Self::BadSpec { .. }
            | Self::Unsatisfiable(_)
            | Self::NoWheels(_)
            | Self::NoNpmPackages(_)
            | Self::BadImage(_)
            | Self::Denied { .. }
            | Self::UnsupportedSystem(_) => false,
        }
    }

    /// Whether a [`DialRule`](crate::DialRule) refused an address.
    pub fn is_denied(&self) -> bool {
        matches!(self, Self::Denied { .. })
    }

    /// Returns the message with its causes, cut to 2,000 bytes, with no control character but line
    /// breaks.
    pub fn message_with_causes(&self) -> String {
        let causes =
            std::iter::successors(Some(self as &dyn std::error::Error), |error| error.source());
        let mut text = causes
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join(": ");
        text.retain(|c| c == '\n' || !c.is_control());
        if text.len() > MAX_MESSAGE_BYTES {
            text.truncate(text.floor_char_boundary(MAX_MESSAGE_BYTES - 3));
            text.push_str("...");
        }
        text
    }

    pub(crate) fn bad_image(reason: impl Into<String>) -> Self {
        Self::BadImage(reason.into())
    }

    pub(crate) fn file(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::File {
            path: path.to_owned(),
            source,
        }
    }
}
