//! The helpers through which commands print. They escape control characters, so that untrusted text
//! cannot control a terminal.

use std::io::Write;
use std::process::ExitCode;

use serde::Serialize;
use serde_json::json;
use toolbus_schemas::api::{Page, Removed};
use toolbus_schemas::{CallError, Json};

/// Prints a line of the result to stdout. Unlike `println!`, it ignores a closed pipe.
#[macro_export]
macro_rules! say {
    ($($text:tt)*) => {{
        $crate::output::write_line(&mut std::io::stdout(), &format!($($text)*));
    }};
}
/// Prints a line that is not part of the result to stderr.
#[macro_export]
macro_rules! note {
    ($($text:tt)*) => {{
        $crate::output::write_line(&mut std::io::stderr(), &format!($($text)*));
    }};
}
pub use {note, say};

/// Writes a line with its control characters escaped. Returns false if the write failed, as when
/// the reader has closed the pipe.
pub fn write_line(stream: &mut impl Write, text: &str) -> bool {
    let mut safe = String::with_capacity(text.len() + 1);
    for letter in text.chars() {
        match letter {
            '\n' | '\t' => safe.push(letter),
            // The same escape as JSON's, so that printed JSON keeps its meaning.
            _ if letter.is_control() => safe.push_str(&format!("\\u{:04x}", u32::from(letter))),
            _ => safe.push(letter),
        }
    }
    safe.push('\n');
    stream.write_all(safe.as_bytes()).is_ok()
}

/// Prints a command's result as text, or as JSON if `--json` was given.
#[derive(Clone, Copy)]
pub struct Printer {
    pub json: bool,
}

impl Printer {
    /// Prints `value` as JSON, or lets `for_people` print it.
    pub fn show<T: Serialize>(
        self,
        value: &T,
        for_people: impl FnOnce(&T),
    ) -> anyhow::Result<ExitCode> {
        if self.json {
            say!("{}", pretty_json(&Json::of(value)?))
        } else {
            for_people(value)
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Prints a complete list, as a single JSON page or as a table.
    pub fn list<T: Serialize, const N: usize>(
        self,
        items: Vec<T>,
        header: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> anyhow::Result<ExitCode> {
        self.show(
            &Page {
                items,
                next_cursor: None,
            },
            |page| print_table(header, page.items.iter().map(row)),
        )
    }

    pub fn show_removed(self, removed: &Removed) -> anyhow::Result<ExitCode> {
        self.show(removed, |removed| say!("removed {}", removed.removed))
    }

    pub fn show_error(self, error: &anyhow::Error) -> ExitCode {
        let coded = match error.downcast_ref() {
            Some(toolbus_client::Error::Refused(coded)) => Some(coded),
            _ => error.downcast_ref::<CallError>(),
        };
        if self.json {
            let details = match coded {
                Some(coded) => json!(coded),
                None => json!({"message": format!("{error:#}")}),
            };
            say!("{:#}", json!({"error": details}));
        }
        note!("error: {error:#}");
        match error.downcast_ref() {
            Some(toolbus_client::Error::Http(_)) => {
                note!("Start one with `toolbus dev`, or set TOOLBUS_URL.")
            }
            Some(toolbus_client::Error::NoOutcome { invocation_id, .. }) => {
                note!(
                    "Run the same command with --id {}",
                    crate::dev_folder::shell_quote(invocation_id)
                );
            }
            _ => {}
        }
        ExitCode::FAILURE
    }
}

pub fn exit_code(is_success: bool) -> ExitCode {
    if is_success {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// Formats JSON with indentation, keeping every digit of its numbers.
pub fn pretty_json(json: &Json) -> String {
    json.tree()
        .ok()
        .and_then(|tree| serde_json::to_string_pretty(&tree).ok())
        .unwrap_or_else(|| json.as_str().to_owned())
}

pub fn print_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let one_line = |cell: String| cell.replace(['\n', '\t'], " ");
    let rows: Vec<_> = std::iter::once(header.map(str::to_owned))
        .chain(rows.into_iter().map(|row| row.map(one_line)))
        .collect();
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    for row in &rows {
        let cells: Vec<_> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect();
        say!("{}", cells.join("  ").trim_end());
    }
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

pub fn format_time(at: chrono::DateTime<chrono::Utc>) -> String {
    at.to_rfc3339_opts(chrono::SecondsFormat::Millis, true)
}

/// Returns the value that `percent` of the `values` do not exceed. They must be sorted.
pub fn percentile(values: &[f64], percent: usize) -> f64 {
    values
        .get((values.len() * percent).div_ceil(100).saturating_sub(1))
        .copied()
        .unwrap_or(0.0)
}
