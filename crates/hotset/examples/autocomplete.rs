//! Suggests the rest of a line as it is typed. Each call computes only the tokens that changed.
//!
//! `cargo run --release --features hub --example autocomplete -- SmolLM2-135M "The quick brown"`

use std::{env, time::Instant};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, line] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("give a model and a line".into());
    };
    let model = hotset::Model::open(model)?;
    model.tokenizer()?.prepare()?;
    let word_ends = line.match_indices(' ').map(|(at, _)| at).chain([line.len()]);
    for typed in word_ends.map(|end| &line[..end]) {
        let start = Instant::now();
        let rest = model.generate(typed).temperature(0.0).max_tokens(6).stop("\n").complete()?;
        println!("{:>8.1?}  {typed}[{}]", start.elapsed(), rest.text);
    }
    Ok(())
}
