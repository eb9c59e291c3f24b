//! The results of a reply's calls, as the messages that each API expects next.

use serde_json::{Value, json};
use toolbus_schemas::model_api::{Format, ModelPart};

use super::ToolCall;

/// What the model is told of one call.
pub struct CallResult<'a> {
    pub call: &'a ToolCall,
    pub parts: Vec<ModelPart>,
    pub is_error: bool,
}

/// The kinds of image to show through an API, or through any API if `format` is not known. There
/// are none if the caller has turned `images` off.
pub fn image_types(format: Option<Format>, images: Option<bool>) -> &'static [&'static str] {
    match format {
        _ if images == Some(false) => &[],
        Some(Format::Gemini) | None => &["image/jpeg", "image/png", "image/webp"],
        Some(Format::Openai | Format::OpenaiResponses | Format::Anthropic) => {
            &["image/gif", "image/jpeg", "image/png", "image/webp"]
        }
    }
}

/// Builds the messages to send to the model next. `results` must be in the order of the calls.
pub fn messages(format: Format, results: &[CallResult]) -> Vec<Value> {
    let mut answers: Vec<_> = results.iter().map(|each| each.answer(format)).collect();
    // Chat Completions and Gemini take no image in a tool's result, so the images follow them all.
    let images: Vec<_> = (results.iter())
        .flat_map(|each| each.labelled_images(format))
        .collect();
    match format {
        _ if answers.is_empty() => answers,
        Format::Openai => {
            answers
                .extend((!images.is_empty()).then(|| json!({"role": "user", "content": images})));
            answers
        }
        Format::OpenaiResponses => answers,
        Format::Anthropic => vec![json!({"role": "user", "content": answers})],
        Format::Gemini => vec![json!({"role": "user", "parts": ([answers, images].concat())})],
    }
}

impl CallResult<'_> {
    fn answer(&self, format: Format) -> Value {
        let ToolCall { id, name, .. } = self.call;
        match format {
            // Only the legacy `function_call`, which preceded `tool_calls`, has no id.
            Format::Openai if id.is_none() => {
                json!({"role": "function", "name": name, "content": self.text()})
            }
            Format::Openai => json!({"role": "tool", "tool_call_id": id, "content": self.text()}),
            Format::OpenaiResponses => {
                let output = match self.images().next() {
                    Some(_) => self.blocks(format),
                    None => self.text().into(),
                };
                json!({"type": "function_call_output", "call_id": id, "output": output})
            }
            Format::Anthropic => json!({
                "type": "tool_result",
                "tool_use_id": id,
                "content": self.blocks(format),
                "is_error": self.is_error,
            }),
            Format::Gemini => {
                // The result is sent as text, since Gemini would round a number in an object to a
                // double.
                let key = if self.is_error { "error" } else { "output" };
                let mut response = json!({"name": name, "response": {key: self.text()}});
                if let Some(id) = id {
                    response["id"] = id.as_str().into();
                }
                json!({"functionResponse": response})
            }
        }
    }

    fn text(&self) -> String {
        let lines = self.parts.iter().map(|part| match part {
            ModelPart::Text { text } => text.as_str(),
            ModelPart::Image { .. } => "[an image, shown after the results]",
        });
        lines.collect::<Vec<_>>().join("\n")
    }

    /// Leaves out an empty text, which Anthropic's API rejects.
    fn blocks(&self, format: Format) -> Value {
        let is_empty =
            |part: &ModelPart| matches!(part, ModelPart::Text { text } if text.trim().is_empty());
        let parts = self.parts.iter().filter(|part| !is_empty(part));
        parts.map(|part| block(format, part)).collect()
    }

    fn images(&self) -> impl Iterator<Item = &ModelPart> {
        let parts = self.parts.iter();
        parts.filter(|part| matches!(part, ModelPart::Image { .. }))
    }

    fn labelled_images(&self, format: Format) -> Vec<Value> {
        if ![Format::Openai, Format::Gemini].contains(&format) {
            return Vec::new();
        }
        let label = ModelPart::Text {
            text: format!("An image from the tool call {}:", self.call.id_or_name()),
        };
        self.images()
            .flat_map(|image| [block(format, &label), block(format, image)])
            .collect()
    }
}

fn block(format: Format, part: &ModelPart) -> Value {
    match part {
        ModelPart::Text { text } => match format {
            Format::Openai | Format::Anthropic => json!({"type": "text", "text": text}),
            Format::OpenaiResponses => json!({"type": "input_text", "text": text}),
            Format::Gemini => json!({"text": text}),
        },
        ModelPart::Image { media_type, data } => {
            let url = || format!("data:{media_type};base64,{data}");
            match format {
                Format::Openai => json!({"type": "image_url", "image_url": {"url": url()}}),
                Format::OpenaiResponses => json!({"type": "input_image", "image_url": url()}),
                Format::Anthropic => json!({
                    "type": "image",
                    "source": {"type": "base64", "media_type": media_type, "data": data},
                }),
                Format::Gemini => json!({"inlineData": {"mimeType": media_type, "data": data}}),
            }
        }
    }
}
