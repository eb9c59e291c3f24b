//! Finds the restrictions that a client's settings put on a server, such as lists of allowed tools.
//! Each restriction is either applied, or the server is not imported.

use anyhow::{Context, bail, ensure};
use serde_json::{Map, Value};
use toolbus_schemas::closest_match;
use toolbus_schemas::mcp::NewServer;

use super::settings::{ClientSettings, ServerEntry};

/// The fields that list the only tools allowed. Field names are compared in lower case and without
/// punctuation, since each client spells them differently.
const ALLOW_LIST_FIELDS: [&str; 6] = [
    "tools",
    "enabledtools",
    "includetools",
    "includedtools",
    "allowedtools",
    "allowtools",
];
const DENY_LIST_FIELDS: [&str; 7] = [
    "disabledtools",
    "excludetools",
    "excludedtools",
    "disallowedtools",
    "blockedtools",
    "deniedtools",
    "ignoretools",
];
/// The fields that disable a whole server, each with the value that does so.
const DISABLING_FIELDS: [(&str, bool); 4] = [
    ("disabled", true),
    ("enabled", false),
    ("isactive", false),
    ("active", false),
];
/// The fields that the conversion reads.
const SUPPORTED_FIELDS: [&str; 12] = [
    "type",
    "transport",
    "transportType",
    "command",
    "args",
    "env",
    "envFile",
    "cwd",
    "url",
    "serverUrl",
    "httpUrl",
    "headers",
];
/// The fields that let a client skip its confirmation prompt before a call. They restrict nothing.
const AUTO_APPROVE_FIELDS: [&str; 5] = [
    "autoapprove",
    "alwaysallow",
    "autoapprovetools",
    "autoapprovedtools",
    "trust",
];
/// An unknown field whose name contains one of these may be a restriction, so its server is not
/// imported.
const RESTRICTION_KEYWORDS: &str = "\
    allow approv block confirm deny denied disab enab exclu filter inclu only permi polic \
    restrict root sandbox tool write";
const ALLOWED_SERVERS_POINTERS: [&str; 3] =
    ["/mcp/allowed", "/allowMCPServers", "/allowedMcpServers"];
const DENIED_SERVERS_POINTERS: [&str; 5] = [
    "/mcp/excluded",
    "/excludeMCPServers",
    "/disabledMcpServers",
    "/disabledMcpjsonServers",
    "/deniedMcpServers",
];
const DENIED_TOOLS_POINTERS: [&str; 4] = [
    "/excludeTools",
    "/tools/exclude",
    "/disabledTools",
    "/permissions/deny",
];

pub(super) fn is_server_disabled(settings: &ClientSettings, entry: &ServerEntry) -> bool {
    let disabled_by_entry = entry
        .fields
        .as_object()
        .into_iter()
        .flatten()
        .any(|(name, value)| {
            let is_true = !["false", "0"]
                .contains(&value.to_string().trim_matches('"').to_lowercase().as_str());
            DISABLING_FIELDS.contains(&(normalize_field_name(name).as_str(), is_true))
        });
    let lists_server = |list: &Vec<Value>| {
        list.iter()
            .any(|each| *each.get("serverName").unwrap_or(each) == entry.name_in_file)
    };
    let list_at = |place: &&str| settings.file.pointer(place)?.as_array();
    let whole_server_rule = format!("mcp__{}", entry.name_in_file);
    disabled_by_entry
        || ALLOWED_SERVERS_POINTERS
            .iter()
            .filter_map(list_at)
            .any(|list| !lists_server(list))
        || DENIED_SERVERS_POINTERS
            .iter()
            .filter_map(list_at)
            .any(lists_server)
        || file_wide_deny_rules(settings)
            .any(|rule| rule.trim_end_matches("__*") == whole_server_rule)
}

/// Applies the file's restrictions to `server`. Returns the names of the fields that toolbus
/// ignores.
pub(super) fn apply(
    settings: &ClientSettings,
    entry: &ServerEntry,
    server: &mut NewServer,
) -> anyhow::Result<Vec<String>> {
    let prefixes = [
        format!("mcp__{}__", entry.name_in_file),
        format!("{}__", entry.name_in_file),
    ];
    let without_prefix = |name: &'_ str| {
        prefixes
            .iter()
            .find_map(|prefix| name.strip_prefix(prefix))
            .map(str::to_owned)
    };
    let mut unused = Vec::new();
    for (field, value) in entry.fields.as_object().into_iter().flatten() {
        let names = || -> anyhow::Result<Vec<String>> {
            let names: Vec<String> = serde_json::from_value(value.clone())
                .ok()
                .with_context(|| format!("its `{field}` must be a list of the names of tools"))?;
            Ok(names
                .into_iter()
                .map(|name| without_prefix(&name).unwrap_or(name))
                .collect())
        };
        match normalize_field_name(field).as_str() {
            _ if SUPPORTED_FIELDS.contains(&field.as_str()) => {}
            name if DISABLING_FIELDS.iter().any(|(switch, _)| *switch == name) => {}
            name if ALLOW_LIST_FIELDS.contains(&name) => allow_only(server, field, names()?)?,
            name if DENY_LIST_FIELDS.contains(&name) => names()?
                .iter()
                .try_for_each(|tool| disable_tool(server, tool))?,
            name if AUTO_APPROVE_FIELDS.contains(&name)
                || (name == "sandboxenabled" && *value == false) =>
            {
                unused.push(field.clone())
            }
            name if RESTRICTION_KEYWORDS
                .split(' ')
                .any(|word| name.contains(word)) =>
            {
                bail!(
                    "its `{field}` may narrow it, and has no counterpart here: remove that, or \
                     use `mcp add`"
                )
            }
            name => match suggest_field(name) {
                Some(meant) => bail!("its `{field}` is not read: did you mean `{meant}`?"),
                None => unused.push(field.clone()),
            },
        }
    }
    for rule in file_wide_deny_rules(settings) {
        match without_prefix(rule) {
            Some(tool) => disable_tool(server, &tool)?,
            // These lists also name the client's built-in tools and other servers' tools.
            None if rule.contains("__") || rule.contains('(') => {}
            None => disable_tool(server, rule)?,
        }
    }
    Ok(unused)
}

pub(super) fn disable_tool(server: &mut NewServer, tool: &str) -> anyhow::Result<()> {
    ensure!(tool != "*", "every one of its tools is switched off");
    reject_pattern(tool)?;
    server.tools.insert(
        tool.to_owned(),
        Map::from_iter([("enabled".to_owned(), false.into())]),
    );
    Ok(())
}

fn allow_only(server: &mut NewServer, field: &str, mut tools: Vec<String>) -> anyhow::Result<()> {
    if tools.iter().any(|tool| tool == "*") {
        return Ok(());
    }
    tools.iter().try_for_each(|tool| reject_pattern(tool))?;
    tools.retain(|tool| server.only.is_empty() || server.only.contains(tool));
    ensure!(!tools.is_empty(), "its `{field}` leaves it no tool");
    server.only = tools;
    Ok(())
}

fn reject_pattern(tool: &str) -> anyhow::Result<()> {
    ensure!(
        !tool.contains(['*', '?', '(']),
        "it picks its tools by the pattern {tool:?}: list their names instead"
    );
    Ok(())
}

fn file_wide_deny_rules(settings: &ClientSettings) -> impl Iterator<Item = &str> {
    let lists = DENIED_TOOLS_POINTERS
        .iter()
        .filter_map(|place| settings.file.pointer(place)?.as_array());
    lists.flatten().filter_map(Value::as_str)
}

/// Returns the supported field that `name` is probably a misspelling of. Ignoring such a field is
/// unsafe, since a server may be less restricted without its variables or arguments.
fn suggest_field(name: &str) -> Option<&'static str> {
    let by_part = [
        ("envfile", "envFile"),
        ("env", "env"),
        ("argument", "args"),
        ("header", "headers"),
    ];
    let by_part = by_part
        .into_iter()
        .find(|(part, _)| name.contains(part))
        .map(|(_, field)| field);
    let known = SUPPORTED_FIELDS
        .into_iter()
        .chain(["disabled", "disabledTools"]);
    by_part.or(closest_match(name, known).filter(|field| field.len().abs_diff(name.len()) <= 1))
}

fn normalize_field_name(name: &str) -> String {
    name.replace(['_', '-', ' '], "").to_lowercase()
}
