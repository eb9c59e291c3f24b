//! What an agent meets: the clients, the adapters for frameworks, and stock MCP clients.

mod adapters;
mod agent_calls;
mod clients;
pub mod examples;
mod get_result;
pub mod stock_clients;
mod upstreams;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::support::Stack;

/// A picture of one pixel.
const PNG: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";
/// Sets `$file` to the only parameter of a shell tool.
const READ_PATH: &str = r#"file=$(cut -d'"' -f4);"#;

fn png_bytes() -> Vec<u8> {
    BASE64_STANDARD.decode(PNG).unwrap()
}

/// Registers `chart`, which returns the number of lines in the file `sheet`, and draws [`PNG`].
async fn add_chart_tool(stack: &Stack) {
    let draw = format!(r#"echo {PNG} | base64 -d > "$TOOLBUS_OUT/chart.png";"#);
    let more = json!({
        "description": "Draws a sheet of sales as a chart.",
        "side_effects": "read",
        "parameters_schema": {"required": ["sheet"], "properties": {"sheet": {"type": "string"}}},
    });
    let script = format!(r#"{READ_PATH} {draw} wc -l < "$file""#);
    stack.add_shell_tool("chart", &script, more).await;
}

/// Joins the text blocks of a result.
fn text_of(result: &Value) -> String {
    let blocks = result["content"].as_array().into_iter().flatten();
    let texts: Vec<_> = blocks.filter_map(|block| block["text"].as_str()).collect();
    texts.join("\n")
}
