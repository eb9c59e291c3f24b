//! The built-in tools that run their caller's code. Every tenant has the shared ones. A tenant that
//! sets its own packages gets copies, which hide those.

use toolbus_core::manifest;
use toolbus_schemas::manifest::Run;
use toolbus_schemas::version::ToolStatus;
use toolbus_schemas::{CallError, Code, TenantId};

use super::Registry;

pub(super) const MANIFESTS: [&str; 2] = [
    include_str!("builtins/run_script.yaml"),
    include_str!("builtins/python_session.yaml"),
];

impl Registry {
    /// Registers the tenant's copies with these packages, or removes them if there are none.
    pub(crate) async fn set_code_packages(
        &self,
        tenant_id: &TenantId,
        packages: Option<&[String]>,
    ) -> Result<(), CallError> {
        for text in MANIFESTS {
            let mut copy = manifest::read(text.as_bytes())?;
            let tool_id = copy.tool_id.clone();
            let own = self.own_versions(tenant_id, &tool_id).await?;
            let mut kept = own.iter().filter(|each| each.status != ToolStatus::Removed);
            let is_copy = match kept.next_back() {
                Some(version) => Some(self.definition(version).await?.manifest.is_code_tool()),
                None => None,
            };
            match (packages, is_copy) {
                (None, Some(true)) => {
                    self.set_status(tenant_id, &tool_id, None, ToolStatus::Removed)
                        .await?;
                }
                (None, _) => {}
                (Some(_), Some(false)) => {
                    let problem =
                        format!("cannot be set while a tool of yours is called {tool_id}");
                    return Err(CallError::for_field(
                        Code::VERSION_EXISTS,
                        "code_packages",
                        problem,
                    ));
                }
                (Some(packages), _) => {
                    copy.version = None;
                    if let Run::Sandboxed(program) = &mut copy.run {
                        program.packages = packages.to_vec();
                    }
                    manifest::check(&copy)?;
                    self.register(tenant_id, copy).await?;
                }
            }
        }
        Ok(())
    }
}
