//! Tests that pin the public interface besides the schemas in `schemas/json/`: commands, flags,
//! settings and routes. A line of `tests/surface.txt` must never be removed once it has been
//! released.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use clap::CommandFactory;

fn collect_command_lines(command: &clap::Command, path: &str, lines: &mut BTreeSet<String>) {
    for argument in command.get_arguments() {
        let name = argument.get_long().map_or_else(
            || format!("<{}>", argument.get_id()),
            |long| format!("--{long}"),
        );
        lines.insert(format!("argument {path} {name}"));
        lines.extend(
            argument
                .get_env()
                .map(|variable| format!("setting {}", variable.display())),
        );
    }
    for inner in command.get_subcommands() {
        lines.extend(
            inner
                .get_name_and_visible_aliases()
                .iter()
                .map(|name| format!("command {path} {name}")),
        );
        lines.extend(
            inner
                .get_aliases()
                .map(|alias| format!("alias {path} {alias}")),
        );
        collect_command_lines(inner, &format!("{path} {}", inner.get_name()), lines);
    }
}

fn surface() -> BTreeSet<String> {
    let routes = toolbus_coordinator::routes().into_iter();
    let mut lines = routes
        .map(|route| format!("route {} {}", route.method, route.path))
        .collect();
    collect_command_lines(&crate::cli::Cli::command(), "toolbus", &mut lines);
    lines
}

#[test]
fn the_surface_only_grows() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/surface.txt");
    let now = surface();
    let pinned: BTreeSet<_> = fs::read_to_string(&path)
        .unwrap()
        .lines()
        .map(String::from)
        .collect();
    assert_eq!(
        Vec::from_iter(pinned.difference(&now)),
        [""; 0],
        "users' programs need these"
    );
    if std::env::var_os("UPDATE_SCHEMAS").is_some() {
        return fs::write(
            path,
            String::from_iter(now.iter().map(|line| format!("{line}\n"))),
        )
        .unwrap();
    }
    assert_eq!(
        Vec::from_iter(now.difference(&pinned)),
        [""; 0],
        "run `UPDATE_SCHEMAS=1 cargo test the_surface`"
    );
}

#[test]
fn the_manual_names_every_setting() {
    let pages = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs")).unwrap();
    let manual =
        String::from_iter(pages.filter_map(|page| fs::read_to_string(page.unwrap().path()).ok()));
    let lines = surface();
    let missing = lines
        .iter()
        .filter_map(|line| line.strip_prefix("setting "))
        .filter(|name| !manual.contains(name));
    assert_eq!(Vec::from_iter(missing), [""; 0]);
}
