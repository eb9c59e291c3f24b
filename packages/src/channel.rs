//! The one channel that packages come from, and the client that reaches it.

use std::path::PathBuf;
use std::time::Duration;

use rattler_conda_types::{Channel, ChannelConfig};

pub(crate) fn conda_forge() -> Channel {
    // The root only matters for channels given as relative paths.
    Channel::from_name(
        "conda-forge",
        &ChannelConfig::default_with_root_dir(PathBuf::from("/")),
    )
}

pub(crate) fn client() -> reqwest::Result<reqwest::Client> {
    builder().build()
}

/// Returns a builder that trusts the system's certificates, or those in `SSL_CERT_FILE` and
/// `SSL_CERT_DIR`, and follows `HTTPS_PROXY`.
pub(crate) fn builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .user_agent(concat!("toolbus/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(Duration::from_secs(30))
        .read_timeout(Duration::from_secs(120))
}
