//! Turns `npx` and `uvx`, which would fetch whatever is newest at each start, into packages that
//! are pinned once.

use anyhow::{Context, bail};

/// If `command` starts with a launcher such as `npx`, replaces it with the command that the
/// launcher would run, and returns the packages that it needs.
pub(super) fn extract_packages(command: &mut Vec<String>) -> anyhow::Result<Vec<String>> {
    if command.len() > 2
        && program_name(&command[0]) == "cmd"
        && command[1].eq_ignore_ascii_case("/c")
    {
        command.drain(..2);
    }
    let (is_npm, skipped) = match (
        command.first().map(|word| program_name(word)).as_deref(),
        command.get(1..3),
    ) {
        (Some("npx" | "bunx"), _) => (true, 1),
        (Some("uvx"), _) => (false, 1),
        (Some("uv"), Some(words)) if words == ["tool", "run"] => (false, 3),
        (Some("docker" | "podman"), _) => {
            bail!(
                "a sandbox cannot start a container: give the server an `image` and its own command"
            )
        }
        _ => return Ok(Vec::new()),
    };
    let entry = |spec: &str| {
        if is_npm {
            format!("npm:{spec}")
        } else {
            format!(
                "pip:{}",
                spec.trim_end_matches("@latest").replace('@', "==")
            )
        }
    };
    let mut words = command.split_off(skipped).into_iter();
    let mut packages = Vec::new();
    let mut names_program = false;
    let target = loop {
        let word = words.next().context("the command names no package")?;
        let (flag, inline) = word
            .split_once('=')
            .map_or((word.as_str(), None), |(flag, value)| {
                (flag, Some(value.to_owned()))
            });
        let value = || {
            inline
                .or_else(|| words.next())
                .with_context(|| format!("{flag} has no value"))
        };
        match (flag, is_npm) {
            (
                "-y" | "--yes" | "-q" | "--quiet" | "--silent" | "--" | "--refresh" | "--no-cache"
                | "--isolated",
                _,
            ) => {}
            ("-p" | "--package", true) | ("--from", false) => {
                packages.push(entry(&value()?));
                names_program = true;
            }
            ("--with", false) => packages.push(entry(&value()?)),
            ("-p" | "--python", false) => packages.push(format!("python={}", value()?)),
            _ if flag.starts_with('-') => bail!(
                "the launcher's option {flag} has no counterpart here: name the packages and \
                 the command yourself"
            ),
            _ => break word,
        }
    };
    let unscoped = target.rsplit('/').next().unwrap_or_default();
    let program = if names_program {
        &target
    } else {
        unscoped
            .split(['@', '=', '<', '>', '[', '~'])
            .next()
            .unwrap_or_default()
    };
    packages.extend((!names_program).then(|| entry(&target)));
    *command = [program.to_owned()].into_iter().chain(words).collect();
    Ok(packages)
}

/// Returns a program's name in lower case, without its folder or a Windows extension.
fn program_name(program: &str) -> String {
    program
        .rsplit(['/', '\\'])
        .next()
        .unwrap_or_default()
        .to_lowercase()
        .trim_end_matches(".exe")
        .trim_end_matches(".cmd")
        .to_owned()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_launcher_becomes_packages() {
        for (given, command, packages) in [
            (
                "npx -y @s/server-a@1.2 --port 1",
                "server-a --port 1",
                "npm:@s/server-a@1.2",
            ),
            (
                r"cmd /c C:\node\npx.cmd --package=a@latest b -y",
                "b -y",
                "npm:a@latest",
            ),
            (
                "/opt/bin/uvx --python 3.13 --with c a[x]@1.0 go",
                "a go",
                "python=3.13 pip:c pip:a[x]==1.0",
            ),
            ("uv tool run --from a>=2 b", "b", "pip:a>=2"),
            ("node server.js", "node server.js", ""),
        ] {
            let mut words = given.split(' ').map(String::from).collect();
            assert_eq!(
                (
                    super::extract_packages(&mut words).unwrap().join(" "),
                    words.join(" ")
                ),
                (packages.into(), command.into())
            );
        }
    }
}
