//! Downloads a model's files from its hub and caches them. Each file is written atomically.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::Error;
use crate::local::MODEL_FILES;

const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(900);
const MAX_FILE_BYTES: usize = 2 << 30;

/// Whether `model` has the form `OWNER/NAME`.
pub(crate) fn is_model_name(model: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(char::is_alphanumeric)
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    model
        .split_once('/')
        .is_some_and(|(owner, name)| is_part(owner) && is_part(name))
}

pub(crate) async fn fetch(
    client: impl Fn() -> Result<reqwest::Client, Error>,
    hub_url: &str,
    model: &str,
    cache: &Path,
) -> Result<PathBuf, Error> {
    let folder = cache.join(model);
    for name in MODEL_FILES
        .into_iter()
        .filter(|name| !folder.join(name).is_file())
    {
        let action = format!("fetch {name} of {model}");
        let request_error = |error| Error::from_request(&action, error);
        let write_error = |error| Error::new(&action, error);
        let request = client()?
            .get(format!("{hub_url}/{model}/resolve/main/{name}"))
            .timeout(DOWNLOAD_TIMEOUT);
        let mut response = request
            .send()
            .await
            .and_then(reqwest::Response::error_for_status)
            .map_err(request_error)?;
        std::fs::create_dir_all(&folder).map_err(write_error)?;
        let mut file = tempfile::NamedTempFile::new_in(&folder).map_err(write_error)?;
        let mut bytes = 0;
        while let Some(chunk) = response.chunk().await.map_err(request_error)? {
            bytes += chunk.len();
            if bytes > MAX_FILE_BYTES {
                return Err(Error::new(&action, "it is over 2 GiB"));
            }
            file.write_all(&chunk).map_err(write_error)?;
        }
        tokio::task::block_in_place(|| file.as_file().sync_all()).map_err(write_error)?;
        file.persist(folder.join(name))
            .map_err(|error| write_error(error.error))?;
    }
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_lead_out_of_the_cache() {
        assert!(is_model_name("sentence-transformers/all-MiniLM-L6-v2"));
        for other in [
            "../x",
            "a/..",
            "/models/a",
            "./a",
            "a/b/c",
            "a",
            "a/",
            "a/b?c",
        ] {
            assert!(!is_model_name(other), "{other}");
        }
    }
}
