//! Plans for machines that are not at hand.

use hotset_format::{DType, ModelSpec, Precision, Step};
use hotset_plan::{Error, Options, Placement, Plan};
use hotset_topology::Machine;

fn llama([width, hidden, layers, heads, kv_heads, vocab, context]: [usize; 7]) -> ModelSpec {
    ModelSpec::from_config(&format!(
        r#"{{"model_type": "llama", "hidden_size": {width}, "intermediate_size": {hidden},
        "num_hidden_layers": {layers}, "num_attention_heads": {heads}, "num_key_value_heads": {kv_heads},
        "vocab_size": {vocab}, "max_position_embeddings": {context}, "tie_word_embeddings": true}}"#
    ))
    .unwrap()
}

fn stories() -> ModelSpec {
    llama([288, 768, 6, 6, 6, 32_000, 256])
}

fn smol() -> ModelSpec {
    llama([576, 1536, 30, 9, 3, 49_152, 8192])
}

fn machine(name: &str) -> Machine {
    let mut machine = Machine::synthetic(match name {
        "16 cores" => "l3:2(size=32MiB) l2:8(size=1MiB) core:1 pu:2",
        "96 cores" => "l3:12(size=96MiB) l2:8(size=1MiB) core:1 pu:2",
        "192 cores" => "package:2 [numa] l3:12(size=32MiB) l2:8(size=1MiB) core:1 pu:1",
        "hybrid" => "l3:1(size=30MiB) l2:14(size=1MiB) core:1 pu:1",
        "4 cores" => "l3:1(size=4MiB) l2:4(size=256KiB) core:1 pu:1",
        _ => "l3:1(size=8MiB) l2:1(size=512KiB) core:1 pu:1",
    })
    .unwrap();
    if name == "hybrid" {
        machine.cores[..8].iter_mut().for_each(|core| core.fast = false);
    }
    machine
}

fn plan(
    spec: &ModelSpec,
    dtype: DType,
    machine_name: &str,
    options: Options,
) -> Result<Plan, Error> {
    Plan::new(spec, &|_| dtype, &machine(machine_name), &options)
}

fn cpus(plan: &Plan) -> Vec<usize> {
    plan.workers.iter().filter_map(|worker| worker.cpu).collect()
}

fn required() -> Options {
    Options { require_cache: true, ..Options::default() }
}

#[test]
fn stories_in_bf16_fits_one_group_of_eight_even_with_its_whole_head() {
    for full_head in [false, true] {
        let plan =
            plan(&stories(), DType::BF16, "16 cores", Options { full_head, ..required() }).unwrap();
        assert_eq!(cpus(&plan), [0, 2, 4, 6, 8, 10, 12, 14]);
        assert_eq!((plan.cached_positions(), plan.screen.is_some()), (Some(256), !full_head));
        assert!(plan.workers.iter().all(|worker| worker.budget == 4 << 20));
    }
}

#[test]
fn smol_in_q8_overflows_sixteen_cores_and_fits_ninety_six() {
    let overflowing = plan(&smol(), DType::Q8_0, "16 cores", Options::default()).unwrap();
    assert_eq!((overflowing.workers.len(), overflowing.cached_positions()), (16, None));
    assert!(matches!(
        plan(&smol(), DType::Q8_0, "16 cores", required()),
        Err(Error::OverBudget(_))
    ));
    let large = plan(&smol(), DType::Q8_0, "96 cores", required()).unwrap();
    assert!(large.workers.len() > 8 && large.cached_positions() == Some(8192));
}

#[test]
fn every_row_has_one_owner_and_bytes_are_balanced() {
    for (name, threads) in
        [("one core", 1), ("4 cores", 3), ("16 cores", 16), ("96 cores", 96), ("192 cores", 192)]
    {
        let plan = plan(
            &smol(),
            DType::Q8_0,
            name,
            Options { threads: Some(threads), ..Options::default() },
        )
        .unwrap();
        for matrix in plan.steps.iter().flat_map(Step::matrices).chain([&plan.head]) {
            assert!(
                matrix.bounds.is_sorted() && matrix.rows(0..threads) == (0..matrix.weight.rows)
            );
        }
        let bytes = || plan.workers.iter().map(|worker| worker.weight_bytes);
        assert!(bytes().max().unwrap() * 100 <= bytes().min().unwrap() * 115, "{name}");
    }
}

#[test]
fn the_kv_cache_counts_against_the_budget() {
    let long = llama([288, 768, 6, 6, 6, 32_000, 65_536]);
    let unlimited = plan(&long, DType::Q4_0, "hybrid", Options::default()).unwrap();
    let (worker, positions) = (&unlimited.workers[0], unlimited.cached_positions().unwrap());
    // Two bytes for each key and value, and a scale for each of both in every head.
    assert_eq!(unlimited.total(|worker| worker.kv_bytes), 6 * (288 * 4 + 6 * 8));
    assert!(
        positions > 2000
            && worker.weight_bytes + positions as u64 * worker.kv_bytes <= worker.budget
    );

    let refusal = plan(&long, DType::Q4_0, "hybrid", required()).unwrap_err().to_string();
    assert!(refusal.contains(&format!("--ctx {positions},")), "{refusal}");
    assert!(
        plan(&long, DType::Q4_0, "hybrid", Options { context: Some(positions), ..required() })
            .is_ok()
    );
    assert!(
        plan(&long, DType::Q4_0, "hybrid", Options { context: Some(positions + 1), ..required() })
            .is_err()
    );
}

#[test]
fn a_refusal_names_a_dtype_that_fits() {
    let deeper = llama([288, 768, 7, 6, 6, 32_000, 256]);
    let refusal = plan(&deeper, DType::F32, "hybrid", required()).unwrap_err().to_string();
    assert!(refusal.contains("it would fit with --dtype bf16,"), "{refusal}");
    let precision = Precision { dtype: Some(DType::BF16), head_dtype: None };
    assert!(plan(&deeper, DType::F32, "hybrid", Options { precision, ..required() }).is_ok());
}

#[test]
fn a_model_too_large_for_a_small_machine_runs_from_ram_and_says_so() {
    for (name, workers) in [("4 cores", 4), ("one core", 1)] {
        let plan = plan(&stories(), DType::BF16, name, Options::default()).unwrap();
        let placement = Placement::new(
            &plan,
            &stories(),
            &|_| DType::BF16,
            &machine(name),
            &Options::default(),
        )
        .to_string();
        assert!(
            plan.workers.len() == workers
                && placement.starts_with("in RAM: ")
                && !placement.contains('\n')
        );
    }
}

#[test]
fn slow_cores_are_left_out_unless_asked_for_and_then_get_less() {
    assert_eq!(
        cpus(&plan(&smol(), DType::Q8_0, "hybrid", Options::default()).unwrap()),
        [8, 9, 10, 11, 12, 13]
    );
    let all =
        plan(&smol(), DType::Q8_0, "hybrid", Options { threads: Some(14), ..Options::default() })
            .unwrap();
    assert!(all.workers[13].weight_bytes * 10 < all.workers[0].weight_bytes * 6);
}

#[test]
fn a_tiny_model_leaves_cores_out() {
    let tiny = llama([64, 172, 5, 8, 4, 512, 512]);
    assert!(plan(&tiny, DType::Q8_0, "96 cores", Options::default()).unwrap().workers.len() <= 2);
}

#[test]
fn a_cpu_quota_bounds_the_workers() {
    let limited = Machine { parallelism: 3, ..machine("16 cores") };
    assert_eq!(
        Plan::new(&smol(), &|_| DType::Q8_0, &limited, &Options::default()).unwrap().workers.len(),
        3
    );
}

#[test]
fn impossible_options_are_refused_with_the_numbers() {
    let message =
        |options| plan(&stories(), DType::F32, "4 cores", options).unwrap_err().to_string();
    let cores = Some("2-5".parse().unwrap());
    assert_eq!(
        message(Options { cores, ..Options::default() }),
        "CPU 4 is not available to this process; choose --cores from 0-3"
    );
    assert!(
        message(Options { context: Some(300), ..Options::default() })
            .contains("300 tokens is outside this model's range of 1 to 256")
    );
    assert!(
        message(Options { threads: Some(5000), ..Options::default() }).contains("5000 threads")
    );
}

#[test]
fn every_readable_type_has_tiles_of_about_its_own_size() {
    for dtype in DType::all() {
        assert!(
            hotset_plan::layout_of(dtype).tile_bytes(1024) * 100
                <= 16 * dtype.row_bytes(1024) * 120,
            "{dtype}"
        );
    }
}
