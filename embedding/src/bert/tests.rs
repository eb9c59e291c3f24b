//! Runs a tiny model whose weights follow from their names. The expected vectors are those that
//! `candle-transformers` 0.11 computes from the same weights.

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use super::*;

const TOKENS: [u32; 5] = [1, 7, 3, 3, 9];
const GELU: [f32; 6] = [
    2.5899954,
    -0.75440425,
    1.2495825,
    -1.3304297,
    0.36111283,
    -0.95838445,
];
const GELU_APPROXIMATE: [f32; 6] = [
    2.5899549, -0.7543656, 1.2495602, -1.3305129, 0.36112124, -0.958352,
];
const RELU: [f32; 6] = [
    2.583306, -0.7425396, 1.2399642, -1.3352355, 0.3642175, -0.9804513,
];

fn config() -> Value {
    json!({
        "model_type": "bert",
        "vocab_size": 10,
        "type_vocab_size": 2,
        "max_position_embeddings": 8,
        "hidden_size": 6,
        "intermediate_size": 9,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
    })
}

/// Returns each tensor's name and shape.
fn shapes() -> Vec<(String, Vec<usize>)> {
    let mut shapes = Vec::new();
    for (table, rows) in [("word", 10), ("position", 8), ("token_type", 2)] {
        shapes.push((
            format!("embeddings.{table}_embeddings.weight"),
            vec![rows, 6],
        ));
    }
    let mut modules = vec![("embeddings.LayerNorm".to_owned(), vec![6])];
    for layer in 0..2 {
        for (module, shape) in [
            ("attention.self.query", vec![6, 6]),
            ("attention.self.key", vec![6, 6]),
            ("attention.self.value", vec![6, 6]),
            ("attention.output.dense", vec![6, 6]),
            ("attention.output.LayerNorm", vec![6]),
            ("intermediate.dense", vec![9, 6]),
            ("output.dense", vec![6, 9]),
            ("output.LayerNorm", vec![6]),
        ] {
            modules.push((format!("encoder.layer.{layer}.{module}"), shape));
        }
    }
    for (module, shape) in modules {
        shapes.push((format!("{module}.bias"), vec![shape[0]]));
        shapes.push((format!("{module}.weight"), shape));
    }
    shapes
}

/// Builds a `model.safetensors`. The weights are multiples of 1/16, so every type holds them
/// exactly.
fn model_file(dtype: Dtype, rename: fn(&str) -> String) -> Vec<u8> {
    let encode = |value: f32| match dtype {
        Dtype::BF16 => value.to_le_bytes()[2..].to_vec(),
        Dtype::F64 => f64::from(value).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    };
    let mut tensors = Vec::new();
    for (name, shape) in shapes() {
        let seed: usize = name.bytes().map(usize::from).sum();
        let weight = |index: usize| ((seed + index) * (seed + index) % 47) as f32 / 16.0 - 1.5;
        let count: usize = shape.iter().product();
        let bytes: Vec<u8> = (0..count).map(weight).flat_map(encode).collect();
        tensors.push((rename(&name), shape, bytes));
    }
    let views = tensors
        .iter()
        .map(|(name, shape, bytes)| (name, TensorView::new(dtype, shape.clone(), bytes).unwrap()));
    safetensors::serialize(views, None).unwrap()
}

fn load(config: Value, file: &[u8]) -> Result<Bert, BoxError> {
    Bert::load(&serde_json::from_value(config)?, file)
}

fn assert_gives(model: &Bert, expected: [f32; 6]) {
    let vector = model.mean_vector(&TOKENS).unwrap();
    assert_eq!(vector.len(), expected.len());
    let is_close = |(found, expected): (&f32, f32)| (found - expected).abs() < 1e-5;
    assert!(vector.iter().zip(expected).all(is_close), "{vector:?}");
}

#[test]
fn each_activation_gives_the_reference_vector() {
    let file = model_file(Dtype::F32, str::to_owned);
    for (activation, expected) in [
        ("gelu", GELU),
        ("geluapproximate", GELU_APPROXIMATE),
        ("relu", RELU),
    ] {
        let mut config = config();
        config["hidden_act"] = activation.into();
        assert_gives(&load(config, &file).unwrap(), expected);
    }
}

#[test]
fn other_tensor_types_and_names_give_the_same_vector() {
    let tensorflow_name = |name: &str| {
        let name = name.replace("Norm.weight", "Norm.gamma");
        format!("bert.{}", name.replace("Norm.bias", "Norm.beta"))
    };
    for file in [
        model_file(Dtype::BF16, str::to_owned),
        model_file(Dtype::F64, str::to_owned),
        model_file(Dtype::F32, tensorflow_name),
    ] {
        assert_gives(&load(config(), &file).unwrap(), GELU);
    }
}

#[test]
fn a_config_that_does_not_fit_the_weights_is_refused() {
    let file = model_file(Dtype::F32, str::to_owned);
    for (field, value, expected) in [
        ("num_attention_heads", json!(0), "multiple"),
        ("num_attention_heads", json!(4), "multiple"),
        ("num_hidden_layers", json!(3), "no tensor"),
        ("intermediate_size", json!(10), "shape"),
        ("position_embedding_type", json!("rotary"), "absolute"),
    ] {
        let mut config = config();
        config[field] = value;
        let error = load(config, &file).err().unwrap().to_string();
        assert!(error.contains(expected), "{field}: {error}");
    }
}

#[test]
fn tokens_that_the_model_cannot_embed_are_refused() {
    let model = load(config(), &model_file(Dtype::F32, str::to_owned)).unwrap();
    for tokens in [&[][..], &[10], &[1; 9]] {
        assert!(model.mean_vector(tokens).is_err(), "{tokens:?}");
    }
}
