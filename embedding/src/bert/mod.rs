//! The forward pass of a BERT encoder, on the CPU and in `f32`, for one text at a time.
//!
//! It is written out here because a machine-learning framework adds a fifth to the build time.
//! Stored vectors are compared with new ones, so the arithmetic here must
//! stay that of the published architecture. Activations are row-major, with one row per token.

mod matrix;
#[cfg(test)]
mod tests;
mod weights;

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use safetensors::SafeTensors;
use serde::Deserialize;

use self::matrix::{Matrix, add_product};
use self::weights::Weights;
use crate::BoxError;

/// The parts of a model's `config.json` that inference needs.
#[derive(Deserialize)]
pub(crate) struct Config {
    pub max_position_embeddings: usize,
    vocab_size: usize,
    type_vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    hidden_act: Activation,
    layer_norm_eps: f32,
    position_embedding_type: Option<String>,
    model_type: Option<String>,
}

pub(crate) struct Bert {
    hidden_size: usize,
    word_embeddings: Vec<f32>,
    position_embeddings: Vec<f32>,
    /// The embedding of token type 0, which every token of a single text has.
    token_type_embedding: Vec<f32>,
    embedding_norm: LayerNorm,
    layers: Vec<EncoderLayer>,
}

impl Bert {
    /// Loads a model from the content of its `model.safetensors`.
    pub(crate) fn load(config: &Config, safetensors: &[u8]) -> Result<Self, BoxError> {
        let hidden_size = config.hidden_size;
        if hidden_size == 0 || !hidden_size.is_multiple_of(config.num_attention_heads) {
            return Err("`hidden_size` must be a multiple of `num_attention_heads`".into());
        }
        let positions = config.position_embedding_type.as_deref();
        if positions.is_some_and(|kind| kind != "absolute") {
            return Err("`position_embedding_type` must be `absolute`".into());
        }

        let tensors = SafeTensors::deserialize(safetensors)?;
        let weights = Weights::of_encoder(&tensors, config.model_type.as_deref());
        let embeddings = weights.within("embeddings");
        let table = |name, rows| embeddings.within(name).read("weight", &[rows, hidden_size]);
        let mut token_type_embedding = table("token_type_embeddings", config.type_vocab_size)?;
        token_type_embedding.truncate(hidden_size);
        let layers = (0..config.num_hidden_layers)
            .map(|index| weights.within(&format!("encoder.layer.{index}")))
            .map(|layer| EncoderLayer::load(&layer, config));
        Ok(Self {
            hidden_size,
            word_embeddings: table("word_embeddings", config.vocab_size)?,
            position_embeddings: table("position_embeddings", config.max_position_embeddings)?,
            token_type_embedding,
            embedding_norm: LayerNorm::load(&embeddings.within("LayerNorm"), config)?,
            layers: layers.collect::<Result<_, _>>()?,
        })
    }

    /// Returns the mean of the tokens' vectors after the last layer.
    pub(crate) fn mean_vector(&self, token_ids: &[u32]) -> Result<Vec<f32>, BoxError> {
        let mut hidden = self.embed_tokens(token_ids)?;
        for layer in &self.layers {
            layer.apply(&mut hidden, token_ids.len());
        }
        let mut mean = vec![0.0; self.hidden_size];
        for token in hidden.chunks_exact(self.hidden_size) {
            add(&mut mean, token);
        }
        for value in &mut mean {
            *value /= token_ids.len() as f32;
        }
        Ok(mean)
    }

    fn embed_tokens(&self, token_ids: &[u32]) -> Result<Vec<f32>, BoxError> {
        if token_ids.is_empty() {
            return Err("the text has no tokens".into());
        }
        let mut positions = self.position_embeddings.chunks_exact(self.hidden_size);
        let mut hidden = Vec::with_capacity(token_ids.len() * self.hidden_size);
        for id in token_ids {
            let mut words = self.word_embeddings.chunks_exact(self.hidden_size);
            let word = words
                .nth(*id as usize)
                .ok_or("the tokenizer does not match the model")?;
            let position = positions.next().ok_or("the text has too many tokens")?;
            let start = hidden.len();
            hidden.extend_from_slice(word);
            add(&mut hidden[start..], &self.token_type_embedding);
            add(&mut hidden[start..], position);
        }
        self.embedding_norm.apply(&mut hidden);
        Ok(hidden)
    }
}

struct EncoderLayer {
    heads: usize,
    query: Linear,
    key: Linear,
    value: Linear,
    attention_output: Linear,
    attention_norm: LayerNorm,
    intermediate: Linear,
    activation: Activation,
    output: Linear,
    output_norm: LayerNorm,
}

impl EncoderLayer {
    fn load(weights: &Weights, config: &Config) -> Result<Self, BoxError> {
        let hidden = config.hidden_size;
        let intermediate = config.intermediate_size;
        let linear = |name, inputs, outputs| Linear::load(&weights.within(name), inputs, outputs);
        let norm = |name| LayerNorm::load(&weights.within(name), config);
        Ok(Self {
            heads: config.num_attention_heads,
            query: linear("attention.self.query", hidden, hidden)?,
            key: linear("attention.self.key", hidden, hidden)?,
            value: linear("attention.self.value", hidden, hidden)?,
            attention_output: linear("attention.output.dense", hidden, hidden)?,
            attention_norm: norm("attention.output.LayerNorm")?,
            intermediate: linear("intermediate.dense", hidden, intermediate)?,
            activation: config.hidden_act,
            output: linear("output.dense", intermediate, hidden)?,
            output_norm: norm("output.LayerNorm")?,
        })
    }

    fn apply(&self, hidden: &mut [f32], tokens: usize) {
        let attended = self.self_attention(hidden, tokens);
        add(hidden, &self.attention_output.apply(&attended, tokens));
        self.attention_norm.apply(hidden);

        let mut intermediate = self.intermediate.apply(hidden, tokens);
        for value in &mut intermediate {
            *value = self.activation.apply(*value);
        }
        add(hidden, &self.output.apply(&intermediate, tokens));
        self.output_norm.apply(hidden);
    }

    /// Computes scaled dot-product attention. Each head reads and writes its own band of columns.
    fn self_attention(&self, hidden: &[f32], tokens: usize) -> Vec<f32> {
        let queries = self.query.apply(hidden, tokens);
        let keys = self.key.apply(hidden, tokens);
        let values = self.value.apply(hidden, tokens);
        let width = hidden.len() / tokens;
        let head_size = width / self.heads;
        let scale = (head_size as f32).sqrt().recip();

        let mut attended = vec![0.0; hidden.len()];
        for start in (0..width).step_by(head_size) {
            let band = |all| Matrix::new(all, tokens, width).columns(start, head_size);
            let mut scores = vec![0.0; tokens * tokens];
            add_product(
                &mut scores,
                tokens,
                band(&queries),
                band(&keys).transposed(),
            );
            for row in scores.chunks_exact_mut(tokens) {
                softmax(row, scale);
            }
            let probabilities = Matrix::new(&scores, tokens, tokens);
            add_product(&mut attended[start..], width, probabilities, band(&values));
        }
        attended
    }
}

struct Linear {
    inputs: usize,
    /// One row for each input. That is the transpose of the stored form, and faster to multiply by.
    weight: Vec<f32>,
    bias: Vec<f32>,
}

impl Linear {
    fn load(weights: &Weights, inputs: usize, outputs: usize) -> Result<Self, BoxError> {
        let stored = weights.read("weight", &[outputs, inputs])?;
        let mut weight = Vec::with_capacity(stored.len());
        for input in 0..inputs {
            weight.extend(stored.iter().skip(input).step_by(inputs));
        }
        let bias = weights.read("bias", &[outputs])?;
        Ok(Self {
            inputs,
            weight,
            bias,
        })
    }

    fn apply(&self, input: &[f32], tokens: usize) -> Vec<f32> {
        let outputs = self.bias.len();
        let input = Matrix::new(input, tokens, self.inputs);
        let weight = Matrix::new(&self.weight, self.inputs, outputs);
        let mut output = self.bias.repeat(tokens);
        add_product(&mut output, outputs, input, weight);
        output
    }
}

struct LayerNorm {
    weight: Vec<f32>,
    bias: Vec<f32>,
    epsilon: f32,
}

impl LayerNorm {
    fn load(weights: &Weights, config: &Config) -> Result<Self, BoxError> {
        // Models that were converted from TensorFlow keep its names.
        let (weight, bias) = if weights.has("gamma") {
            ("gamma", "beta")
        } else {
            ("weight", "bias")
        };
        Ok(Self {
            weight: weights.read(weight, &[config.hidden_size])?,
            bias: weights.read(bias, &[config.hidden_size])?,
            epsilon: config.layer_norm_eps,
        })
    }

    fn apply(&self, hidden: &mut [f32]) {
        let width = self.weight.len() as f32;
        for token in hidden.chunks_exact_mut(self.weight.len()) {
            let mean = token.iter().sum::<f32>() / width;
            let squares = token.iter().map(|value| (value - mean) * (value - mean));
            let scale = (squares.sum::<f32>() / width + self.epsilon).sqrt().recip();
            for ((value, weight), bias) in token.iter_mut().zip(&self.weight).zip(&self.bias) {
                *value = (*value - mean) * scale * weight + bias;
            }
        }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Activation {
    Gelu,
    GeluApproximate,
    Relu,
}

impl Activation {
    fn apply(self, x: f32) -> f32 {
        match self {
            Self::Gelu => 0.5 * x * (1.0 + erf(x * FRAC_1_SQRT_2)),
            Self::GeluApproximate => {
                let inner = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044_715 * x * x * x);
                0.5 * x * (1.0 + inner.tanh())
            }
            Self::Relu => x.max(0.0),
        }
    }
}

/// The error function, by Abramowitz and Stegun's formula 7.1.26. It is about as exact as an `f32`.
fn erf(x: f32) -> f32 {
    const COEFFICIENTS: [f32; 5] = [
        1.061_405_4,
        -1.453_152,
        1.421_413_8,
        -0.284_496_72,
        0.254_829_6,
    ];
    let t = 1.0 / (1.0 + 0.327_591_1 * x.abs());
    let polynomial = COEFFICIENTS.iter().fold(0.0, |sum, next| (sum + next) * t);
    (1.0 - polynomial * (-x * x).exp()).copysign(x)
}

/// Replaces `scores` with the softmax of `scale` times them.
fn softmax(scores: &mut [f32], scale: f32) {
    // Subtracting the maximum keeps the exponentials from overflowing.
    let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let mut sum = 0.0;
    for score in scores.iter_mut() {
        *score = ((*score - max) * scale).exp();
        sum += *score;
    }
    for score in scores {
        *score /= sum;
    }
}

fn add(sums: &mut [f32], terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}
