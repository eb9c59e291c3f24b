//! Resolves the limits and permissions of a call. The operator, the agent, the tool and the request
//! each set bounds, and no level can widen what an outer level allows.

use std::path::Path;

use toolbus_schemas::manifest::Manifest;
use toolbus_schemas::network::HostRule;
use toolbus_schemas::resources::{Bounds, LIMITS, Limits, Mount, MountMode};
use toolbus_schemas::{CallError, Code};

/// Refuses these bounds if they exceed those of `key`.
pub fn check_within(bounds: &Bounds, key: &Bounds) -> Result<(), CallError> {
    for ((name, ..), (wanted, most)) in LIMITS
        .into_iter()
        .zip(bounds.limits.values().into_iter().zip(key.limits.values()))
    {
        if let Some((wanted, most)) = wanted.zip(most).filter(|(wanted, most)| wanted > most) {
            return Err(over_limit(&format!("limits.{name}"), wanted, KEY, most));
        }
    }
    let own = &bounds.permissions;
    let key = &key.permissions;
    resolve_mounts(
        own.filesystem.as_deref().unwrap_or_default(),
        &[(KEY, key.filesystem.as_deref())],
    )?;
    resolve_hosts(
        own.network.as_deref().unwrap_or_default(),
        &[(KEY, key.network.as_deref())],
    )
    .map(drop)
}

/// The limits and permissions that one call runs with.
#[derive(Clone, Debug, PartialEq)]
pub struct ResolvedLimits {
    pub timeout_seconds: f64,
    pub memory_mb: u32,
    pub cpu_millicores: u32,
    pub processes: u32,
    pub scratch_mb: u32,
    pub mounts: Vec<GrantedMount>,
    pub network: Vec<HostRule>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GrantedMount {
    pub path: String,
    pub is_writable: bool,
    /// The paths of the outer levels that contain this mount. Only the worker can check whether a
    /// symbolic link leads out of them.
    pub allowed_roots: Vec<String>,
}

/// Resolves what a call gets. The call asks for what its innermost level specifies, and that must
/// fit within every outer level. An agent is bounded by both its key and its token. `own_hosts` are
/// those of the compiled tool.
pub fn resolve_limits(
    operator: &Bounds,
    [key, token]: [&Bounds; 2],
    tool: &Manifest,
    own_hosts: &[HostRule],
    request: &Bounds,
) -> Result<ResolvedLimits, CallError> {
    let mut granted = [0.0; 5];
    let defaults = Limits::defaults(tool.default_timeout_seconds());
    for (index, (name, ..)) in LIMITS.into_iter().enumerate() {
        let default = defaults[index];
        let [operator, key, token, tool, request] = [
            &operator.limits,
            &key.limits,
            &token.limits,
            &tool.limits,
            &request.limits,
        ]
        .map(|limits| limits.values()[index]);
        let fitting_default = [operator, key, token]
            .into_iter()
            .flatten()
            .fold(default, f64::min);
        let wanted = request.or(tool).unwrap_or(fitting_default);
        for (whose, most) in [
            (TOOL, tool.or(Some(default))),
            (TOKEN, token),
            (KEY, key),
            (OPERATOR, operator),
        ] {
            if let Some(most) = most.filter(|most| wanted > *most) {
                let field = format!(
                    "{}.{name}",
                    if request.is_some() {
                        "resource_limits"
                    } else {
                        "limits"
                    }
                );
                return Err(over_limit(&field, wanted, whose, most));
            }
        }
        granted[index] = wanted;
    }
    let [
        timeout_seconds,
        memory_mb,
        cpu_millicores,
        processes,
        scratch_mb,
    ] = granted;
    let own = &tool.permissions;
    let [operator, key, token, request] =
        [operator, key, token, request].map(|level| &level.permissions);
    let outer_paths = [
        (TOOL, Some(own.filesystem.as_slice())),
        (TOKEN, token.filesystem.as_deref()),
        (KEY, key.filesystem.as_deref()),
    ];
    let outer_hosts = [
        (TOOL, Some(own_hosts)),
        (TOKEN, token.network.as_deref()),
        (KEY, key.network.as_deref()),
        (OPERATOR, operator.network.as_deref()),
    ];
    Ok(ResolvedLimits {
        timeout_seconds,
        memory_mb: memory_mb as u32,
        cpu_millicores: cpu_millicores as u32,
        processes: processes as u32,
        scratch_mb: scratch_mb as u32,
        mounts: resolve_mounts(
            request.filesystem.as_ref().unwrap_or(&own.filesystem),
            &outer_paths,
        )?,
        network: resolve_hosts(
            request.network.as_deref().unwrap_or(own_hosts),
            &outer_hosts,
        )?,
    })
}

const TOOL: &str = "the tool";
const TOKEN: &str = "the caller's token";
const KEY: &str = "the caller's key";
const OPERATOR: &str = "the worker";

/// The outer levels, each with its name for error messages and the list that it allows, if it sets
/// one.
type OuterLevels<'a, T> = [(&'a str, Option<&'a [T]>)];

fn over_limit(field: &str, wanted: f64, whose: &str, most: f64) -> CallError {
    let problem =
        format!("asks for {wanted}, and {whose} allows {most}: a limit can only be tightened");
    CallError::for_field(Code::RESOURCE_LIMIT, field, problem)
        .with_detail("asked", wanted)
        .with_detail("allowed", most)
}

fn resolve_mounts(
    wanted: &[Mount],
    outer: &OuterLevels<Mount>,
) -> Result<Vec<GrantedMount>, CallError> {
    let is_beneath = |inner: &Mount, outer: &Mount| Path::new(&inner.path).starts_with(&outer.path);
    let is_read_only = |mount: &Mount| mount.mode == MountMode::ReadOnly;
    let mut granted = Vec::new();
    let mut kept_read_only = Vec::new();
    for mount in wanted {
        let mut within = Vec::new();
        for (whose, allowed) in outer
            .iter()
            .filter_map(|(whose, allowed)| Some((whose, (*allowed)?)))
        {
            // The deepest enclosing entry decides. Of two entries at one path, the read-only one
            // wins.
            let around = allowed.iter().filter(|outer| is_beneath(mount, outer));
            let nearest = around.max_by_key(|outer| {
                (
                    Path::new(&outer.path).components().count(),
                    is_read_only(outer),
                )
            });
            let nearest = nearest.filter(|outer| is_read_only(mount) || !is_read_only(outer));
            let refuse = || {
                permission_error(
                    Code::FILESYSTEM_DENIED,
                    "permissions.filesystem",
                    mount,
                    whose,
                    allowed,
                )
            };
            within.push(nearest.ok_or_else(refuse)?.path.clone());
            // A path that a level makes read-only inside a writable folder stays read-only.
            let inside = allowed.iter().filter(|inner| {
                is_read_only(inner) && !is_read_only(mount) && is_beneath(inner, mount)
            });
            kept_read_only.extend(inside.filter(|inner| !wanted.contains(inner)));
        }
        granted.push(GrantedMount {
            path: mount.path.clone(),
            is_writable: !is_read_only(mount),
            allowed_roots: within,
        });
    }
    let keep = |mount: &Mount| GrantedMount {
        path: mount.path.clone(),
        is_writable: false,
        allowed_roots: Vec::new(),
    };
    Ok(granted
        .into_iter()
        .chain(kept_read_only.into_iter().map(keep))
        .collect())
}

fn resolve_hosts(
    wanted: &[HostRule],
    outer: &OuterLevels<HostRule>,
) -> Result<Vec<HostRule>, CallError> {
    for (whose, allowed) in outer
        .iter()
        .filter_map(|(whose, allowed)| Some((whose, (*allowed)?)))
    {
        if let Some(wider) = wanted
            .iter()
            .find(|rule| !allowed.iter().any(|outer| outer.covers(rule)))
        {
            return Err(permission_error(
                Code::NETWORK_DENIED,
                "permissions.network",
                wider,
                whose,
                allowed,
            ));
        }
    }
    Ok(wanted.to_vec())
}

fn permission_error<T: ToString>(
    code: Code,
    field: &str,
    asked: &T,
    whose: &str,
    allowed: &[T],
) -> CallError {
    let asked = asked.to_string();
    let allowed = allowed.iter().map(T::to_string).collect::<Vec<_>>();
    let listed = if allowed.is_empty() {
        "none".to_owned()
    } else {
        format!("only {}", allowed.join(", "))
    };
    CallError::for_field(
        code,
        field,
        format!("asks for {asked}, and {whose} allows {listed}"),
    )
    .with_detail("asked", asked)
    .with_detail("allowed", allowed)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn resolve(
        [operator, agent, mut tool, request]: [Value; 4],
    ) -> Result<ResolvedLimits, CallError> {
        tool["tool_id"] = json!("t");
        tool["description"] = json!("d");
        tool["run"] = json!({"kind": "process", "command": ["true"]});
        let [operator, agent, request] =
            [operator, agent, request].map(|level| serde_json::from_value(level).unwrap());
        let tool: Manifest = serde_json::from_value(tool).unwrap();
        resolve_limits(
            &operator,
            [&agent, &Bounds::default()],
            &tool,
            &tool.hosts(),
            &request,
        )
    }

    fn paths(list: &str) -> Value {
        let mount = |entry: &str| {
            entry
                .split_once(':')
                .map(|(path, mode)| json!({"path": path, "mode": mode}))
        };
        json!({"permissions": {"filesystem": list.split_whitespace().filter_map(mount).collect::<Value>()}})
    }

    #[test]
    fn a_refusal_names_both_values_and_whose_they_are() {
        let memory = |mb| json!({"limits": {"memory_mb": mb}});
        let host = |host| json!({"permissions": {"network": [{"host": host, "port": 443}]}});
        let none = || json!({});
        for (levels, expected) in [
            (
                [none(), none(), none(), memory(2048)],
                "E3102: `resource_limits.memory_mb` asks for 2048, and the tool allows 1024",
            ),
            (
                [none(), memory(256), memory(512), none()],
                "E3102: `limits.memory_mb` asks for 512, and the caller's key allows 256",
            ),
            (
                [memory(64), none(), memory(512), memory(128)],
                "asks for 128, and the worker allows 64",
            ),
            (
                [none(), paths("/a:ro"), paths("/a:rw"), none()],
                "E3203: `permissions.filesystem` asks for /a (rw), and the caller's key allows only /a (ro)",
            ),
            (
                [none(), none(), paths("/a:rw"), paths("/ab:ro")],
                "asks for /ab (ro), and the tool allows only /a (rw)",
            ),
            (
                [none(), none(), paths("/a:rw /a/b:ro"), paths("/a/b/c:rw")],
                "asks for /a/b/c (rw)",
            ),
            (
                [none(), none(), none(), host("a.example")],
                "E3204: `permissions.network` asks for a.example:443, and the tool allows none",
            ),
            (
                [host("*.example"), none(), host("*"), none()],
                "asks for *:443, and the worker allows only *.example:443",
            ),
        ] {
            let refusal = resolve(levels).unwrap_err().to_string();
            assert!(refusal.contains(expected), "{refusal}");
        }
    }

    #[test]
    fn a_narrower_request_keeps_what_is_read_only() {
        let mounts = resolve([
            json!({}),
            json!({}),
            paths("/a:rw /a/b/c:ro"),
            paths("/a/b:rw"),
        ])
        .unwrap()
        .mounts;
        let shown: Vec<_> = mounts
            .iter()
            .map(|mount| {
                (
                    mount.path.as_str(),
                    mount.is_writable,
                    mount.allowed_roots.join(" "),
                )
            })
            .collect();
        assert_eq!(
            shown,
            [
                ("/a/b", true, "/a".to_owned()),
                ("/a/b/c", false, String::new())
            ]
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_config(500))]

        #[test]
        fn a_grant_fits_every_level(levels in proptest::array::uniform4(proptest::option::of(1..2000_u32))) {
            match resolve(levels.map(|mb| json!({"limits": {"memory_mb": mb}}))) {
                Ok(grant) => {
                    prop_assert!(levels.iter().flatten().all(|most| grant.memory_mb <= *most));
                    prop_assert!(levels[2].is_some() || grant.memory_mb <= 1024);
                }
                Err(_) => prop_assert!(levels[2].or(levels[3]).is_some(), "a call that asks for nothing was refused"),
            }
        }
    }
}
