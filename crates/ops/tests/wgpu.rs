//! Holds every GPU kernel to its reference, through WGPU.

#![cfg(feature = "wgpu")]

mod strategies;

use burn::tensor::{Device, DeviceType};
use kiln_ops::Precision;
use kiln_ops::check::{Case, pass};
use proptest::prelude::*;

fn check(case: Case) {
    let gpu = Device::enumerate(DeviceType::Wgpu).into_vec().remove(0);
    case.check(&gpu, Precision::F32).unwrap();
    let [plain, stored] = [false, true].map(|uses_store| case.results(&gpu, pass(), uses_store));
    assert!(plain == stored, "a second run, with a store, must not change a bit");
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..strategies::seeded(36) })]

    #[test]
    #[ignore = "needs a GPU, or a software Vulkan driver such as lavapipe"]
    fn every_operation(case in strategies::case()) {
        check(case);
    }
}
