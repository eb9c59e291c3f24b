//! The mode in which a catalogue of any size is two tools: one finds a tool, and the other calls
//! it. `/mcp` and the model APIs both have it.

use serde_json::{Value, json};
use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::MAX_INTENT_BYTES;
use toolbus_schemas::{AgentContext, CallError, Code, Json, Outcome, Request, Response, excerpt};

use crate::Coordinator;
use crate::access::Caller;
use crate::discovery::{SEARCH_TOOLS, search};

pub(crate) const SEARCH: &str = "search_tools";
pub(crate) const CALL: &str = "call_tool";

/// Returns the definitions of the two tools, as MCP lists them.
pub(crate) fn list() -> Result<Vec<Value>, CallError> {
    let search = toolbus_core::manifest::read(SEARCH_TOOLS.as_bytes())?;
    Ok(vec![
        json!({
            "name": CALL,
            "description": "Calls a tool that search_tools has found.",
            "inputSchema": {
                "type": "object",
                "required": ["tool_id"],
                "properties": {
                    "tool_id": {"type": "string"},
                    "parameters": {
                        "type": "object",
                        "additionalProperties": true,
                        "description": "As the tool's parameters_schema describes them.",
                    },
                    "intent": {
                        "type": "string",
                        "description": "The query that you searched with. \
                            It improves later searches.",
                    },
                },
            },
        }),
        json!({
            "name": SEARCH,
            "description": search.description,
            "inputSchema": search.parameters_schema,
            "annotations": {
                "readOnlyHint": true,
                "destructiveHint": false,
                "idempotentHint": true,
                "openWorldHint": false,
            },
        }),
    ])
}

/// The tool that a model wants to call, with its parameters.
pub(crate) struct CallTarget {
    pub tool_id: String,
    pub parameters: Option<Json>,
    pub intent: Option<String>,
}

impl CallTarget {
    pub(crate) fn into_request(self, agent_context: AgentContext) -> Request {
        Request {
            tool_id: self.tool_id,
            parameters: self.parameters,
            intent: self.intent,
            agent_context,
            ..Request::default()
        }
    }

    /// Reads the target from the arguments of `call_tool`.
    pub(crate) fn from_call_tool_arguments(arguments: Option<&Json>) -> Result<Self, CallError> {
        let wrong =
            |field, problem: &str| CallError::for_field(Code::SCHEMA_VIOLATION, field, problem);
        let arguments = read(arguments)?;
        if let Some((other, _)) = arguments
            .fields()
            .find(|(name, _)| !["tool_id", "parameters", "intent"].contains(&name.as_str()))
        {
            let problem = format!(
                "take only `tool_id`, `parameters` and `intent`: put {:?} in `parameters`",
                excerpt(other, 80)
            );
            return Err(wrong("arguments", &problem));
        }
        let tool_id = arguments
            .get("tool_id")
            .as_str()
            .ok_or_else(|| wrong("tool_id", "must name a tool from search_tools"))?;
        Ok(Self {
            tool_id: tool_id.to_owned(),
            parameters: Some(arguments.get("parameters"))
                .filter(|tree| **tree != Tree::Null)
                .map(Tree::to_json),
            intent: arguments
                .get("intent")
                .as_str()
                .map(|intent| excerpt(intent, MAX_INTENT_BYTES).into_owned()),
        })
    }
}

/// Runs a search that stands in for listing the tools. So it is not recorded as a call, and the
/// caller's tool list need not include it.
pub(crate) async fn search(
    coordinator: &Coordinator,
    caller: &Caller,
    parameters: Option<&Json>,
) -> Response {
    let found = async {
        let mut tree = read(parameters)?;
        toolbus_core::manifest::compile(&toolbus_core::manifest::read(SEARCH_TOOLS.as_bytes())?)?
            .parameters
            .accept(&mut tree)?;
        search::run_search_tool(coordinator, caller, &tree.to_json()).await
    };
    Response::new(Some(
        found.await.map_or_else(Outcome::from, Outcome::success),
    ))
}

fn read(arguments: Option<&Json>) -> Result<Tree, CallError> {
    let tree = arguments.map_or(Ok(Tree::object([])), Json::tree);
    tree.map_err(|error| CallError::for_field(Code::MALFORMED, "arguments", error))
}
