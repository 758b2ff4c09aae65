//! Plans for models that do not fit.

use hotset_format::{DType, ModelSpec};
use hotset_plan::{Card, Error, Footprint, Options, Plan, Ram, is_feed_forward};
use hotset_topology::Machine;

fn spec(layers: usize, experts: usize) -> ModelSpec {
    let family = if experts > 0 { "mixtral" } else { "llama" };
    ModelSpec::from_config(&format!(
        r#"{{"model_type": "{family}", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": {layers},
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 32000, "max_position_embeddings": 32768,
        "num_local_experts": {experts}, "num_experts_per_tok": 2}}"#
    ))
    .unwrap()
}

fn plan(spec: &ModelSpec, budget: u64, gpu: Option<Card>) -> Result<Plan, Error> {
    let machine = Machine::synthetic("l3:1(size=32MiB) l2:8(size=1MiB) core:1 pu:2").unwrap();
    let ram = Some(Ram { budget, used: 30 << 20, is_measured: true });
    Plan::new(spec, &|_| DType::Q4_0, &machine, &Options { ram, gpu, ..Options::default() })
}

fn minimum(refusal: Result<Plan, Error>) -> u64 {
    match refusal {
        Err(Error::TooLittleRam { minimum, .. } | Error::TooLittleVram { minimum, .. }) => minimum,
        other => panic!("{:?}", other.map(|plan| plan.tiers)),
    }
}

#[test]
fn the_minimum_is_enough_and_hardly_depends_on_the_depth() {
    for experts in [0, 8] {
        let [shallow, deep] =
            [8, 80].map(|layers| minimum(plan(&spec(layers, experts), 1 << 20, None)));
        assert!(deep < shallow * 3 / 2 && deep < 800 << 20, "{shallow} {deep}");
        assert!(plan(&spec(80, experts), deep, None).unwrap().context >= 128);
    }
}

#[test]
fn more_memory_means_less_disk_and_the_kept_steps_are_spread_out() {
    for spec in [spec(32, 0), spec(32, 8)] {
        let plans = [1u64, 2, 3, 64].map(|gibibytes| plan(&spec, gibibytes << 30, None).unwrap());
        assert!(plans.is_sorted_by(|a, b| a.weights().disk > b.weights().disk));
        assert!(plans[3].tiers.disk.is_none() && plans[3].context == 32768);
        for (plan, disk) in plans.iter().filter_map(|plan| Some((plan, plan.tiers.disk.as_ref()?)))
        {
            assert!(disk.stream.bytes(disk.split) < plan.tiers.ram.unwrap().budget);
            let kept = &disk.stream.order[..disk.split.kept];
            let early = kept.iter().filter(|step| **step < plan.steps.len() / 2).count();
            assert!(early.abs_diff(kept.len() - early) <= 3);
        }
    }
}

#[test]
fn a_gpu_holds_attention_first_and_stays_within_its_budget() {
    let card = |budget, bus_and_ram| {
        let needs = Footprint {
            fixed_bytes: 3 << 20,
            row_bytes: 1 << 19,
            page_bytes: 17 << 20,
            most_rows: 999,
            most_pages: 999,
        };
        Some(Card { budget, needs, shares_ram: false, bus_and_ram })
    };
    for spec in [spec(32, 0), spec(32, 8)] {
        let least = minimum(plan(&spec, 8 << 30, card(1, None)));
        for (budget, rates) in [least, 2 << 30, 4 << 30, 40 << 30]
            .into_iter()
            .flat_map(|budget| [(budget, [25e9, 60e9]), (budget, [60e9, 25e9])])
        {
            let plan = plan(&spec, 8 << 30, card(budget, Some(rates))).unwrap();
            let vram = plan.vram.as_ref().unwrap();
            assert!(vram.bytes() <= budget && vram.decodes_on_cpu == (rates[1] > rates[0]));
            let held = |feeds: bool| {
                plan.steps
                    .iter()
                    .zip(&vram.held)
                    .filter(move |step| is_feed_forward(step.0) == feeds)
            };
            assert!(held(false).all(|step| *step.1) || held(true).all(|step| !step.1));
            assert_eq!(vram.held.iter().all(|held| *held), budget == 40 << 30);
        }
    }
}
