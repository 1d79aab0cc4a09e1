//! Models of real sizes on the described machines of the manual. The files have no weights, and nothing is loaded.

use raddle::devices::Description;
use raddle::sched::{DeviceId, Holds, Plan};
use raddle::{Blueprint, EngineOptions, Error, Model, PoolUse, Report};
use raddle_bench::{Fill, Shape};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const GPU: DeviceId = DeviceId::new(0);

fn machine(name: &str) -> String {
    std::fs::read_to_string(format!("../docs/machines/{name}.toml")).unwrap()
}

fn try_plan(machine: &str, shape: Shape, options: &EngineOptions) -> raddle::Result<Blueprint> {
    let file = tempfile::NamedTempFile::new().unwrap();
    shape.write(file.path(), Fill::Nothing).unwrap();
    let devices = machine.parse::<Description>()?.open(&options.devices)?;
    Blueprint::on(&devices, &Model::open(file.path()).unwrap(), options)
}

fn plan(machine: &str, shape: Shape, options: &EngineOptions) -> (Blueprint, Report) {
    let blueprint = try_plan(machine, shape, options).unwrap();
    let report = blueprint.report().unwrap();
    println!("{report}");
    assert!(report.pools.iter().all(|pool| pool.budget.is_none_or(|budget| pool.total <= budget)));
    (blueprint, report)
}

fn with_context(context: u32) -> EngineOptions {
    EngineOptions { context: Some(context), ..EngineOptions::default() }
}

fn pool<'a>(report: &'a Report, name: &str) -> &'a PoolUse {
    report.pools.iter().find(|pool| pool.name == name).unwrap()
}

fn bytes(report: &Report, parts: &str, seat: &str) -> u64 {
    let choices = report.choices.iter().filter(|it| it.parts.contains(parts) && it.seat.starts_with(seat));
    choices.map(|choice| choice.bytes).sum()
}

fn is_all_on_the_gpu(plan: &Plan) -> bool {
    plan.steps.iter().all(|step| step.device == GPU)
}

#[test]
fn an_igpu_and_the_host_draw_on_one_pool_and_the_rest_stays_in_the_file() {
    let (_, report) = plan(&machine("laptop-8gib-free"), Shape::FOURTEEN_B, &with_context(2048));
    let (host, gpu) = (pool(&report, "host memory"), pool(&report, "vulkan:0"));
    assert!(gpu.total > 5 * GIB && gpu.total <= 7144 * MIB);
    assert!(host.weights >= gpu.weights && host.total > 7 * GIB && host.total <= 82 * GIB / 10);
    assert!((GIB / 2..3 * GIB / 2).contains(&bytes(&report, "", "cpu, from the disk")));
    assert!(report.warning.unwrap().contains("times slower"));
}

#[test]
fn with_more_free_memory_the_model_is_split_and_the_igpu_within_its_limit() {
    let (_, report) = plan(&machine("laptop-13gib-free"), Shape::FOURTEEN_B, &EngineOptions::default());
    assert!((6 * GIB..=7144 * MIB).contains(&pool(&report, "vulkan:0").total));
    assert!(bytes(&report, "layer", "cpu") > GIB && report.warning.is_none() && report.context >= 4096);
}

#[test]
fn a_card_that_holds_the_model_gets_all_of_it_and_fills_up_with_context() {
    let (blueprint, report) = plan(&machine("card-16gb-and-igpu"), Shape::EIGHT_B, &EngineOptions::default());
    assert!([1, 512].into_iter().all(|tokens| is_all_on_the_gpu(&blueprint.plan(tokens).unwrap())));
    let card = pool(&report, "vulkan:0");
    // A step of context is 128 MiB.
    assert!(report.context > 65536 && card.budget.unwrap() - card.total < 256 * MIB);
}

#[test]
fn a_card_that_draws_its_tokens_copies_no_logits_to_the_host() {
    let (blueprint, _) = plan(&machine("card-8gb"), Shape::ONE_B, &with_context(2048));
    let plan = blueprint.plan(1).unwrap();
    let mut commands = plan.steps.iter().flat_map(|step| &step.commands);
    assert!(!commands.any(|command| matches!(command, raddle::backend::Command::Copy { .. })));
}

#[test]
fn what_a_card_cannot_hold_goes_to_a_second_gpu_if_that_is_quicker() {
    let two_cards = machine("card-8gb") + "[[gpu]]\nname = \"vulkan:1\"\nkind = \"discrete\"\navailable = \"6 GiB\"\n";
    let (_, report) = plan(&two_cards, Shape::FOURTEEN_B, &EngineOptions::default());
    assert!(bytes(&report, "layer", "vulkan:1") > GIB && bytes(&report, "layer", "cpu") == 0);
}

#[test]
fn a_mixture_on_two_cards_crosses_once_and_a_full_card_is_left_out() {
    let card = |name: &str| format!("[[gpu]]\nname = \"{name}\"\nkind = \"discrete\"\navailable = \"11.5 GiB\"\n");
    let two_cards = format!("[host]\navailable = \"27 GiB\"\n{}{}", card("vulkan:0"), card("vulkan:1"));
    assert!(plan(&two_cards, Shape::THIRTY_B_A3B, &with_context(2048)).0.plan(1).unwrap().steps.len() <= 6);

    let full = EngineOptions { memory_limits: "vulkan:0=0".parse().unwrap(), ..with_context(2048) };
    let (blueprint, report) = plan(&machine("card-8gb"), Shape::THIRTY_B_A3B, &full);
    assert_eq!((blueprint.plan(1).unwrap().dispatches_on(GPU).count(), report.micro_batch), (0, 512));
}

#[test]
fn flags_are_honoured_where_that_takes_some_finding() {
    let unequal = machine("card-8gb") + "[[gpu]]\nname = \"vulkan:1\"\nkind = \"discrete\"\navailable = \"3.7 GiB\"\n";
    let (_, report) = plan(&unequal, Shape::FOURTEEN_B, &EngineOptions { gpu_layers: Some(99), ..with_context(2048) });
    assert_eq!(bytes(&report, "", "cpu"), 0);

    let large_steps = EngineOptions { micro_batch: 8192, ..EngineOptions::default() };
    assert_eq!(plan(&machine("commit-limit-6gb"), Shape::EIGHT_B, &large_steps).1.micro_batch, 8192);
}

#[test]
fn unified_memory_holds_a_long_context_and_no_input_is_copied() {
    let (blueprint, report) = plan(&machine("unified-96gb"), Shape::THIRTY_B_A3B, &with_context(131_072));
    for plan in [1, 512].map(|tokens| blueprint.plan(tokens).unwrap()) {
        let mut commands = plan.steps.iter().flat_map(|step| &step.commands);
        assert!(is_all_on_the_gpu(&plan) && plan.steps.iter().all(|step| step.relays.is_empty()));
        assert!(!commands.any(|command| matches!(command, raddle::backend::Command::Copy { .. })));
    }
    assert_eq!((report.context, pool(&report, "host memory").cache >> 30), (131_072, 12));
}

#[test]
fn a_small_card_gets_the_attention_and_the_host_most_experts() {
    let (blueprint, report) = plan(&machine("card-8gb"), Shape::THIRTY_B_A3B, &EngineOptions::default());
    assert_eq!(bytes(&report, "attention", "cpu"), 0);
    assert!(bytes(&report, "experts", "cpu") > 2 * bytes(&report, "experts", "vulkan:0"));
    assert!(bytes(&report, "experts", "vulkan:0") > 2 * GIB && report.warning.is_none());
    // A prompt is computed on the card, from copies on a queue of their own; a single token is not.
    let queues = |prediction: &raddle::Prediction| Vec::from_iter(prediction.queues.iter().map(|it| it.name.clone()));
    assert!(queues(&report.prompt).contains(&"vulkan:0/transfer".to_owned()) && report.micro_batch > 512);
    assert_eq!(queues(&report.generation), ["vulkan:0", "cpu"]);
    assert!(blueprint.plan(1).unwrap().bytes_on(GPU, |holds| holds == Holds::Arena) < 64 * MIB);
}

#[test]
fn under_a_commit_limit_the_weights_run_from_the_mapped_file() {
    let (_, report) = plan(&machine("commit-limit-6gb"), Shape::FOURTEEN_B, &with_context(2048));
    let (host, committed) = (pool(&report, "host memory"), pool(&report, "the commit limit"));
    assert!(committed.total <= 6_000_000_000 && committed.mapped == 0);
    assert!(host.mapped > host.weights && report.warning.is_none());
}

#[test]
fn a_refusal_gives_the_numbers_and_remedies_that_work() {
    let limits = |text: &str| EngineOptions { memory_limits: text.parse().unwrap(), ..with_context(131_072) };
    let pinned = EngineOptions { gpu_layers: Some(48), ..with_context(4096) };
    for (name, options, numbers) in [
        ("commit-limit-6gb", limits("host=10GiB"), "of host memory (cache 24.00 GiB"),
        ("card-8gb", pinned, "of vulkan:0 (cache 768 MiB"),
        ("card-8gb", limits("host=16GiB"), "What would fit: -c 7"),
    ] {
        let Err(error) = try_plan(&machine(name), Shape::FOURTEEN_B, &options) else { panic!("it fits") };
        println!("{error}");
        let Error::DoesNotFit { remedies, .. } = &error else { panic!("{error}") };
        assert!(error.to_string().contains(numbers) && remedies[0].starts_with('-'));
        for remedy in remedies.iter().filter(|remedy| remedy.starts_with('-')) {
            let mut options = options.clone();
            match remedy.split([' ', ',']).collect::<Vec<_>>()[..] {
                ["-c", context, ..] => options.context = context.parse().ok(),
                ["-ngl", layers, ..] => options.gpu_layers = layers.parse().ok(),
                ["--kv-type", "q8_0"] => options.kv_type = raddle::ir::DType::Q8_0,
                _ => panic!("{remedy} is not tried"),
            }
            plan(&machine(name), Shape::FOURTEEN_B, &options);
        }
    }
}

#[test]
fn snapshots_of_recurrent_state_count_against_the_host() {
    let (_, shape) = *Shape::NAMED.iter().find(|(name, _)| *name == "qwen3.5-4b").unwrap();
    let cache = |snapshots| {
        let options = EngineOptions { snapshots, ..with_context(4096) };
        pool(&plan(&machine("card-8gb"), Shape { layers: 4, ..shape }, &options).1, "host memory").cache
    };
    // Three layers each keep 32 heads of 128 by 128 floats, and a little for their convolution.
    assert_eq!((cache(0), cache(10) / (10 * MIB)), (0, 6));
}

#[test]
fn waking_the_processor_is_predicted_only_after_a_long_turn_of_the_gpu() {
    let rates = "[host.rates]\nbandwidth = 40\nfile_bandwidth = 30\narithmetic = 800\nfloat_arithmetic = 300\n\
                 attention = 200\nlink = 1.5\nlaunch = 2\nhand_over = 20\n";
    let extra_micros = |gpu_layers: u32| {
        let options = EngineOptions { gpu_layers: Some(gpu_layers), ..with_context(64) };
        let machine = |wake| format!("{}{rates}wake = {wake}", machine("card-8gb"));
        let [without, with] = [0, 700].map(|wake| plan(&machine(wake), Shape::ONE_B, &options).1.generation.seconds);
        (1e6 * (with - without)).round()
    };
    assert_eq!([1, 15].map(extra_micros), [0.0, 700.0]);
}

#[test]
fn a_slow_igpu_gets_steps_that_its_watchdog_waits_for() {
    let (blueprint, report) = plan(&machine("laptop-13gib-free"), Shape::ONE_B, &with_context(131_072));
    let busy = report.prompt.queues.iter().flat_map(|queue| &queue.busy);
    assert!(busy.clone().all(|(start, end)| end - start <= 0.25));
    // At the end of this context, attention over 512 tokens would take 0.9 s in one dispatch.
    assert_eq!(report.micro_batch, 256);
    assert!(blueprint.plan(256).unwrap().steps.len() >= 16 && blueprint.plan(1).unwrap().steps.len() == 1);
}

#[test]
fn a_description_is_read_back_as_it_is_written_and_a_wrong_one_is_explained() {
    let description: Description = machine("unified-96gb").parse().unwrap();
    assert_eq!(description.to_string().parse::<Description>().unwrap(), description);
    for (from, to, message) in [
        ("threads", "thread", "unknown field `thread`"),
        ("86 GiB", "lots", "line 4"),
        ("86 GiB", "86", "has a unit"),
        ("vulkan:0", "cuda:0", "not a device"),
        ("vulkan:0", "cpu", "taken"),
        ("210.0", "0.0", "above zero"),
        ("210.0", "nan", "above zero"),
    ] {
        let error = machine("unified-96gb").replace(from, to).parse::<Description>().unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
