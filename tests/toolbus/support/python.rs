//! Python tools whose source a test gives.

use serde_json::{Value, json};

use super::{Stack, StackBuilder, python_prefix};

/// Returns a builder for a stack whose workers can run Python.
pub async fn python_stack_builder() -> StackBuilder {
    Stack::builder().set("TOOLBUS_RUNTIME_DIRS", python_prefix().await.display())
}

/// Registers a tool that runs the function `run` of `source`, with the effects folder in `$DIR`.
pub async fn add_python_tool(stack: &Stack, tool_id: &str, source: &str, more: Value) {
    let mut manifest = stack.shell_manifest(tool_id, "", more);
    let env = manifest["run"]["env"].take();
    manifest["run"] = json!({"kind": "python", "handler": "main.py:run", "files": {"main.py": source}, "env": env});
    stack.register(manifest).await;
}
