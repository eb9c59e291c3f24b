//! A trigger's definition: its checks, its sealed form, and the masking of its parameters.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use toolbus_core::expression::{Expression, JsonTemplate};
use toolbus_core::redaction::masking::SECRET_PLACEHOLDER;
use toolbus_core::redaction::sensitive;
use toolbus_schemas::api::TriggerDefinition;
use toolbus_schemas::json::Tree;
use toolbus_schemas::{CallError, Code, Json, check_id};

use super::schedule::Schedule;
use super::scope;

/// The limit of the parameters, both as they are stored and with their expressions filled in.
const MAX_PARAMETER_BYTES: usize = 64 * 1024;
const MAX_TOOL_RULES: usize = 100;

/// What is sealed in a trigger's row.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredDefinition {
    pub definition: TriggerDefinition,
    /// JSON pointers to the parameters that were sensitive when the trigger was stored. They stay
    /// so even if the tool is changed or removed.
    pub sensitive: Vec<String>,
}

impl StoredDefinition {
    /// Returns the definition with its sensitive parameters masked.
    pub(super) fn masked(&self) -> Result<TriggerDefinition, CallError> {
        let mut parameters = parameters(&self.definition)?;
        sensitive::redact(&mut parameters, &self.sensitive);
        Ok(TriggerDefinition {
            parameters: parameters.to_json(),
            ..self.definition.clone()
        })
    }

    /// Replaces each masked value with the one that it stands for in `earlier`, so that a trigger
    /// can be stored as it was shown. A value is never handed to another tool in this way.
    pub(super) fn unmask(&mut self, earlier: Option<&Self>) -> Result<(), CallError> {
        let placeholder = Tree::from(SECRET_PLACEHOLDER);
        let mut own = parameters(&self.definition)?;
        let earlier = earlier.filter(|old| old.definition.tool_id == self.definition.tool_id);
        if let Some(earlier) = earlier {
            let mut kept = parameters(&earlier.definition)?;
            for pointer in &earlier.sensitive {
                if let (Some(value), Some(kept)) = (own.at_mut(pointer), kept.at_mut(pointer))
                    && *value == placeholder
                {
                    *value = kept.clone();
                    self.sensitive.push(pointer.clone());
                }
            }
        }
        for pointer in &self.sensitive {
            if own
                .at_mut(pointer)
                .is_some_and(|value| *value == placeholder)
            {
                let problem = format!(
                    "has `{SECRET_PLACEHOLDER}` at {pointer}, and no value is stored for it: \
                     give the real one"
                );
                return Err(malformed("parameters", problem));
            }
        }
        self.sensitive.sort_unstable();
        self.sensitive.dedup();
        self.definition.parameters = own.to_json();
        Ok(())
    }

    /// Fills in the expressions of `template`, which must be this definition's.
    pub(super) fn fill(&self, template: &JsonTemplate, scope: &Tree) -> Result<Json, CallError> {
        let Ok(filled) = template.value(scope) else {
            // An error quotes its expression, so it is taken from the masked parameters.
            let problem = match compile(&self.masked()?)?.value(scope) {
                Err(error) => format!("cannot be filled in: {error}"),
                Ok(_) => "cannot be filled in: an expression in a sensitive field fails".to_owned(),
            };
            return Err(malformed("parameters", problem));
        };
        let filled = filled.to_json();
        check_size(&filled)?;
        Ok(filled)
    }
}

/// Checks all that does not depend on the tenant. Returns the first time of a schedule after `now`.
pub(super) fn check(
    definition: &TriggerDefinition,
    now: DateTime<Utc>,
) -> Result<Option<DateTime<Utc>>, CallError> {
    check_id("project_id", definition.project_id.as_deref())?;
    if definition.cron.is_some() != definition.events.is_empty() {
        let message = "a trigger has either `cron` or `events`, and not both";
        return Err(CallError::new(Code::MALFORMED, message));
    }
    let template = compile(definition)?;
    match schedule(definition)? {
        Some(_) if definition.tools.is_some() => Err(malformed("tools", "goes with `events`")),
        Some(schedule) => match schedule.next_after(now) {
            None => Err(malformed("cron", "matches no date")),
            first => Ok(first),
        },
        None => check_events(definition, &template).map(|()| None),
    }
}

fn check_events(definition: &TriggerDefinition, template: &JsonTemplate) -> Result<(), CallError> {
    if definition.timezone.is_some() {
        return Err(malformed("timezone", "goes with `cron`"));
    }
    let kinds = &definition.events;
    if (1..kinds.len()).any(|index| kinds[..index].contains(&kinds[index])) {
        return Err(malformed("events", "names an event twice"));
    }
    if let Some(rules) = &definition.tools
        && !(1..=MAX_TOOL_RULES).contains(&rules.len())
    {
        let problem = format!("must name 1 to {MAX_TOOL_RULES} tools, or be left out for all");
        return Err(malformed("tools", problem));
    }
    // A mistyped field would otherwise show only when the first event comes.
    let mut scope = scope::with_every_event_field();
    let mut paths = template
        .expressions()
        .into_iter()
        .flat_map(Expression::paths);
    match paths.find(|path| scope.at_mut(&path.pointer()).is_none()) {
        None => Ok(()),
        Some(path) => {
            let problem = format!(
                "reads `{}`, which no event has: the call's fields are under `event.data`",
                path.names.join(".")
            );
            Err(malformed("parameters", problem))
        }
    }
}

/// Returns `None` for a trigger on events.
pub(super) fn schedule(definition: &TriggerDefinition) -> Result<Option<Schedule>, CallError> {
    let parse = |cron| Schedule::parse(cron, definition.timezone.as_deref());
    definition.cron.as_deref().map(parse).transpose()
}

pub(super) fn compile(definition: &TriggerDefinition) -> Result<JsonTemplate, CallError> {
    let variable = match definition.cron {
        Some(_) => scope::SCHEDULED_AT,
        None => scope::EVENT,
    };
    JsonTemplate::from_tree(&parameters(definition)?, &[variable])
        .map_err(|problem| malformed("parameters", problem))
}

pub(super) fn parameters(definition: &TriggerDefinition) -> Result<Tree, CallError> {
    check_size(&definition.parameters)?;
    let parsed = definition.parameters.tree();
    parsed.map_err(|error| malformed("parameters", error))
}

fn check_size(parameters: &Json) -> Result<(), CallError> {
    if parameters.as_str().len() <= MAX_PARAMETER_BYTES {
        return Ok(());
    }
    let problem = format!("of a trigger may have {} KiB", MAX_PARAMETER_BYTES / 1024);
    Err(CallError::for_field(Code::TOO_LARGE, "parameters", problem))
}

fn malformed(field: &str, problem: impl std::fmt::Display) -> CallError {
    CallError::for_field(Code::MALFORMED, field, problem)
}
