//! Completes a preset's manifest from the tool that it calls, and seals its sensitive values.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use toolbus_core::preset::{find_invalid_value, find_unknown_field, remove_fixed_fields};
use toolbus_core::redaction::masking::SECRET_PLACEHOLDER;
use toolbus_core::redaction::sensitive;
use toolbus_infra::catalog::Definition;
use toolbus_infra::crypto::vault::Vault;
use toolbus_infra::postgres::tools::SHARED_OWNER;
use toolbus_schemas::json::{Tree, to_bytes};
use toolbus_schemas::manifest::{Preset, Run};
use toolbus_schemas::{CallError, Code, Json, Manifest, TenantId, artifact, excerpt};

use super::Registry;

/// Each sensitive value, under its JSON pointer.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct SealedValues(Vec<(String, Value)>);

/// A preset's parameters as its tool gets them.
pub(crate) struct FixedValues {
    pub parameters: Tree,
    /// JSON pointers to those that are sensitive.
    pub sensitive: Vec<String>,
}

impl FixedValues {
    /// Puts each sealed value in the place of its placeholder.
    pub(crate) fn open(
        vault: &Vault,
        owner: &TenantId,
        preset: &Preset,
    ) -> Result<Self, CallError> {
        let mut parameters = Value::Object(preset.parameters.clone());
        let mut sensitive = Vec::new();
        for (pointer, value) in SealedValues::open(vault, owner, preset)?.0 {
            let place = parameters.pointer_mut(&pointer);
            if let Some(place) = place.filter(|place| *place == SECRET_PLACEHOLDER) {
                *place = value;
                sensitive.push(pointer);
            }
        }
        let parameters = Json::from(parameters).tree();
        Ok(Self {
            parameters: parameters.map_err(|error| invalid("run.parameters", error))?,
            sensitive,
        })
    }
}

impl SealedValues {
    /// Binds the values to the tool that they are meant for.
    fn context(owner: &TenantId, preset: &Preset) -> Vec<u8> {
        to_bytes(&("preset", owner, &preset.tool_id))
    }

    fn seal(&self, vault: &Vault, owner: &TenantId, preset: &Preset) -> Option<String> {
        let context = Self::context(owner, preset);
        (!self.0.is_empty()).then(|| hex::encode(vault.seal(&context, to_bytes(self))))
    }

    fn open(vault: &Vault, owner: &TenantId, preset: &Preset) -> Result<Self, CallError> {
        let Some(sealed) = &preset.sealed else {
            return Ok(Self::default());
        };
        let plain = hex::decode(sealed)
            .ok()
            .and_then(|sealed| vault.open(&Self::context(owner, preset), sealed).ok());
        let problem = "is from another installation, tenant or tool: remove it, and give the \
            sensitive values in `run.parameters`";
        plain
            .and_then(|plain| serde_json::from_slice(&plain).ok())
            .ok_or_else(|| invalid("run.sealed", problem))
    }
}

impl Registry {
    /// Leaves any other kind of tool as it is.
    pub(super) async fn complete_preset(
        &self,
        owner: &TenantId,
        manifest: &mut Manifest,
    ) -> Result<(), CallError> {
        let Run::Preset(preset) = &mut manifest.run else {
            return Ok(());
        };
        if owner == SHARED_OWNER {
            let problem = "cannot be `preset` in a shared tool, since a tenant's own tool could \
                take the name of the one that it calls";
            return Err(invalid("run.kind", problem));
        }
        let found = self.find(owner, &preset.tool_id, preset.tool_version.as_deref());
        let found = found.await.map_err(|error| match error.code {
            Code::UNAVAILABLE => error,
            _ => invalid(
                "run.tool_id",
                format!("must name a registered tool ({error})"),
            ),
        })?;
        let inner = self.definition(&found).await?;
        self.check_fixed_values(owner, preset, &inner).await?;
        let inner = &inner.manifest;
        let values = self.take_sensitive_values(owner, preset, inner).await?;
        preset.sealed = match self
            .sealed_alike(owner, &manifest.tool_id, preset, &values)
            .await?
        {
            Some(sealed) => Some(sealed),
            None => values.seal(&self.infra.vault, owner, preset),
        };
        manifest.parameters_schema = inner.parameters_schema.clone();
        remove_fixed_fields(&mut manifest.parameters_schema, &preset.parameters);
        manifest.result_schema = inner
            .result_schema
            .clone()
            .filter(|_| inner.run.mcp().is_none());
        manifest.side_effects = inner.side_effects;
        manifest.idempotent = inner.idempotent;
        Ok(())
    }

    /// Refuses values with which every call would fail, for a mistake that is not its caller's.
    async fn check_fixed_values(
        &self,
        owner: &TenantId,
        preset: &Preset,
        inner: &Definition,
    ) -> Result<(), CallError> {
        let tool_id = &preset.tool_id;
        let schema = &inner.manifest.parameters_schema;
        if let Some(name) = find_unknown_field(schema, &preset.parameters) {
            let problem = format!(
                "has `{}`, which {tool_id} does not take",
                excerpt(name, 100)
            );
            return Err(invalid("run.parameters", problem));
        }
        let mut fixed = FixedValues::open(&self.infra.vault, owner, preset)?.parameters;
        // A file is validated as the path that its tool gets.
        if inner.manifest.run.profile().is_sandboxed {
            artifact::extract_inputs(&mut fixed)?;
        }
        let evaluator = &self.infra.budget.evaluator;
        let validated =
            evaluator.repair_and_validate(owner, &inner.compiled.parameters, &mut fixed);
        match validated.await {
            Err(error) if error.code == Code::SCHEMA_VIOLATION => {
                find_invalid_value(&error, &preset.parameters).map_or(Ok(()), |problem| {
                    let problem = format!("does not match the schema of {tool_id} at {problem}");
                    Err(invalid("run.parameters", problem))
                })
            }
            validated => validated.map(drop),
        }
    }

    /// Leaves a placeholder in the preset for each value that the inner tool marks as sensitive.
    async fn take_sensitive_values(
        &self,
        owner: &TenantId,
        preset: &mut Preset,
        inner: &Manifest,
    ) -> Result<SealedValues, CallError> {
        let fixed = FixedValues::open(&self.infra.vault, owner, preset)?;
        let find = || sensitive::pointers(&inner.parameters_schema, &fixed.parameters);
        let mut pointers = self.infra.budget.run_cpu_bound(owner, find).await;
        pointers.extend(fixed.sensitive);
        if pointers.iter().any(String::is_empty) {
            pointers = sensitive::all_pointers(&fixed.parameters.to_json());
        }
        pointers.sort_unstable();
        pointers.dedup();
        let mut parameters = fixed.parameters.into_approximate();
        let mut values = SealedValues::default();
        for pointer in pointers {
            let Some(place) = parameters.pointer_mut(&pointer) else {
                continue;
            };
            if *place == SECRET_PLACEHOLDER {
                let problem = format!("has a placeholder at {pointer}: give the value");
                return Err(invalid("run.parameters", problem));
            }
            let value = std::mem::replace(place, SECRET_PLACEHOLDER.into());
            values.0.push((pointer, value));
        }
        if let Value::Object(parameters) = parameters {
            preset.parameters = parameters;
        }
        Ok(values)
    }

    /// Returns the newest version's `sealed` if it holds the same values. Sealing them again would
    /// give other bytes, and so a new version at each registration.
    async fn sealed_alike(
        &self,
        owner: &TenantId,
        tool_id: &str,
        preset: &Preset,
        values: &SealedValues,
    ) -> Result<Option<String>, CallError> {
        let own = self.own_versions(owner, tool_id).await?;
        let Some(newest) = own.iter().max_by_key(|each| &each.version) else {
            return Ok(None);
        };
        let newest = self.definition(newest).await?;
        let alike = newest.manifest.run.preset().filter(|earlier| {
            let opened = SealedValues::open(&self.infra.vault, owner, earlier);
            earlier.tool_id == preset.tool_id && opened.is_ok_and(|earlier| earlier == *values)
        });
        Ok(alike.and_then(|earlier| earlier.sealed.clone()))
    }
}

fn invalid(field: &str, problem: impl std::fmt::Display) -> CallError {
    CallError::for_field(Code::INVALID_MANIFEST, field, problem)
}
