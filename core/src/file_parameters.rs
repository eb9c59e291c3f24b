//! Parameters that a schema declares as files, with `"format": "toolbus-artifact"`.

use serde_json::Value;
use toolbus_schemas::artifact::{self, ARTIFACT_URI, ArtifactInput, FILE_FORMAT};
use toolbus_schemas::json::Tree;
use toolbus_schemas::{CallError, Code};

use crate::schema_marks::{self, Mark};
use crate::validation::{self, Side};

const FILE: Mark = Mark {
    is_on: |schema| schema["format"] == FILE_FORMAT,
    can_apply_to: |value| matches!(value, Tree::String(_)),
};

pub(crate) fn is_declared_anywhere(schema: &Value) -> bool {
    FILE.is_anywhere_in(schema)
}

/// Turns the URI in each file parameter into one more of `inputs`, which already hold the
/// references. Any other text is refused, since the tool would open it as a path.
pub fn resolve(
    schema: &Value,
    parameters: &mut Tree,
    inputs: &mut Vec<ArtifactInput>,
) -> Result<(), CallError> {
    let refuse = |pointer: String, problem: &str| {
        validation::mismatch_error(Side::Parameters, &[(pointer, problem.to_owned())])
    };
    for pointer in schema_marks::pointers(&FILE, schema, parameters) {
        let Some(place @ Tree::String(_)) = parameters.at_mut(&pointer) else {
            let problem = "holds too many files, or has a schema too large to find them in";
            return Err(CallError::for_field(Code::TOO_LARGE, "parameters", problem));
        };
        let text = place.as_str().unwrap_or_default();
        if let Some(id) = text.strip_prefix(ARTIFACT_URI) {
            if !artifact::is_id(id) {
                return Err(artifact::not_found(id));
            }
            let input = ArtifactInput {
                id: id.to_owned(),
                file_name: id.to_owned(),
            };
            artifact::add_input(inputs, input, place)?;
        } else if !inputs.iter().any(|input| input.placeholder_path() == text) {
            let problem = "must be a file: upload it as an artifact, and give its reference or \
                toolbus://artifacts/ID";
            return Err(refuse(pointer, problem));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_file_is_a_reference_or_a_uri_at_any_depth_and_never_a_path() {
        let file = json!({"type": "string", "format": FILE_FORMAT});
        let one_or_many = json!({"anyOf": [file, {"items": file}, {"type": "null"}]});
        let schema = json!({"properties": {"sheets": one_or_many, "note": {"type": "string"}}});
        let resolved = |parameters: Value| {
            let mut tree = Tree::from(&parameters);
            let mut inputs = artifact::extract_inputs(&mut tree)?;
            resolve(&schema, &mut tree, &mut inputs).map(|()| inputs.len())
        };
        let uri = format!("{ARTIFACT_URI}{}", "a".repeat(64));
        let reference = json!({"$artifact": "b".repeat(64)});
        assert_eq!(resolved(json!({"sheets": uri})), Ok(1));
        assert_eq!(resolved(json!({"sheets": [uri, reference]})), Ok(2));
        assert_eq!(resolved(json!({"sheets": null, "note": uri})), Ok(0));
        let forged = format!("/$artifact/{}", "a".repeat(64));
        for path in ["/etc/passwd", "main.py", &forged] {
            let refusal = resolved(json!({"sheets": [reference, path]})).unwrap_err();
            assert_eq!(refusal.details["errors"][0]["pointer"], "/sheets/1");
        }
    }
}
