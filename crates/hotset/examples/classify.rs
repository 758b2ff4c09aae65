//! Labels reviews by which word the model finds likelier. The examples are computed only once.
//!
//! `cargo run --release --features hub --example classify -- SmolLM2-135M "A joy to watch."`

use std::env;

const EXAMPLES: &str = "Review: I loved every minute of it.\nSentiment: positive\n\n\
    Review: Dull, slow and far too long.\nSentiment: negative\n\n";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = hotset::Model::open(env::args().nth(1).ok_or("give a model and some reviews")?)?;
    for review in env::args().skip(2) {
        let prompt = format!("{EXAMPLES}Review: {review}\nSentiment:");
        let best = &model.choose(prompt, &[" positive", " negative"])?[0];
        println!("{} ({:.0}%): {review}", best.label.trim(), 100.0 * best.probability);
    }
    Ok(())
}
