//! Latent attention at sizes, and with routing, that the small models of each kind leave out.

mod common;

use std::sync::Arc;

use common::*;
use hotset_format::DType;

#[test]
fn real_sizes_of_heads_pass_the_gates_with_the_same_bits_on_any_workers() {
    let kind = r#""model_type": "deepseek_v2", "num_attention_heads": 128, "q_lora_rank": 32,
        "num_hidden_layers": 1, "n_routed_experts": 20, "num_experts_per_tok": 4, "n_group": 5,
        "topk_group": 2, "topk_method": "group_limited_greedy", "moe_intermediate_size": 24"#;
    let (checkpoint, tokens) = (Arc::new(checkpoint(kind, 333, 1)), tokens(70, 0));
    let mut alone = engine(&checkpoint, DType::F16, 1);
    let accuracy = alone.check(&tokens, pure(DType::F16)).unwrap();
    assert!(accuracy.passes(alone.gates()), "{accuracy:?}");
    let expected = logits(&mut alone, &tokens, 9);
    for threads in [2, 3] {
        assert!(logits(&mut engine(&checkpoint, DType::F16, threads), &tokens, 512) == expected);
    }
}
