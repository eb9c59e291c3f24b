//! Lets a tenant run scripts, and calls `run_script`, for the benchmarks and the drills alike.

use std::time::Duration;

use anyhow::Context;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{from_value, json};
use toolbus_client::{Bus, Http, Request};
use toolbus_schemas::Response;

/// A sleep of this length suspends a script, which is then replayed.
pub(crate) const SUSPENDING_SLEEP_SECONDS: u32 = 4;
/// The timeout is long because a tenant's first script waits for Python to install.
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(600);

/// Turns on the feature `code` for the admin's tenant, and runs a first script, which installs
/// Python. No drill needs the other packages that scripts usually get.
pub(crate) async fn enable(admin: &Http, bus: &Bus) -> anyhow::Result<()> {
    let change = json!({"features": {"code": true}, "code_packages": ["python=3.12"]});
    admin.change_tenant_settings(&from_value(change)?).await?;
    run(bus, "pass").await.context("cannot run a script")?;
    Ok(())
}

pub(crate) fn request(code: &str) -> Request {
    Request::new("run_script", json!({"code": code}))
}

/// Runs a script that must succeed.
pub(crate) async fn run(bus: &Bus, code: &str) -> anyhow::Result<Response> {
    let mut response = bus.invoke(request(code), SCRIPT_TIMEOUT).await?;
    response.error.take().map_or(Ok(()), Err)?;
    Ok(response)
}

/// Reads the script's variable `result` from the text of `run_script`'s result.
pub(crate) fn read_result<T: DeserializeOwned>(text: &str) -> Option<T> {
    #[derive(Deserialize)]
    struct Returned<T> {
        result: T,
    }
    let returned: Returned<T> = serde_json::from_str(text).ok()?;
    Some(returned.result)
}
