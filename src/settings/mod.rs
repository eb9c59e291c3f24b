//! The settings of coordinators and workers, from flags and variables.

mod discovery;
mod features;
mod sandbox;
pub use discovery::DiscoveryArgs;
pub use features::FeatureArgs;
pub use sandbox::{HostAccessArgs, RuntimeArgs, SandboxArgs};

use clap::CommandFactory;
use toolbus_cli_support::output::note;
use toolbus_schemas::closest_match;

pub fn warn_of_unknown_variables() {
    fn collect_variable_names(command: &clap::Command, known: &mut Vec<String>) {
        known.extend(
            command
                .get_arguments()
                .filter_map(|argument| Some(argument.get_env()?.to_str()?.to_owned())),
        );
        for command in command.get_subcommands() {
            collect_variable_names(command, known);
        }
    }
    let mut known = ["TOOLBUS_CACHE_DIR", "TOOLBUS_REGISTRY_AUTH_FILE"]
        .map(String::from)
        .to_vec();
    collect_variable_names(&crate::cli::Cli::command(), &mut known);
    for name in std::env::vars_os()
        .filter_map(|(name, _)| name.into_string().ok())
        .filter(|name| !known.contains(name))
    {
        let Some(rest) = name.strip_prefix("TOOLBUS_") else {
            continue;
        };
        match closest_match(
            rest,
            known
                .iter()
                .filter_map(|known| known.strip_prefix("TOOLBUS_")),
        ) {
            Some(meant) => note!("warning: {name} is not a setting; did you mean TOOLBUS_{meant}?"),
            None => note!("warning: {name} is not a setting"),
        }
    }
}
