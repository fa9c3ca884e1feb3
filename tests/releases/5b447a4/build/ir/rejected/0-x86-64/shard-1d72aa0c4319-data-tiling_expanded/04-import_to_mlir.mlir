module {
  func.func @main(%arg0: !torch.vtensor<[4],f32> loc("x0")) -> !torch.vtensor<[4],f32> attributes {torch.onnx_meta.ir_version = 10 : si64, torch.onnx_meta.opset_version = 18 : si64, torch.onnx_meta.producer_name = "", torch.onnx_meta.producer_version = ""} {
    %0 = torch.operator "onnx.Constant"() {torch.onnx.value = dense<0.000000e+00> : tensor<f32>} : () -> !torch.vtensor<[],f32>  loc("Zero")
    %none = torch.constant.none loc("onnx_importer.none")
    %1 = torch.operator "onnx.Max"(%arg0, %0) : (!torch.vtensor<[4],f32>, !torch.vtensor<[],f32>) -> !torch.vtensor<[4],f32>  loc("node_3")
    return %1 : !torch.vtensor<[4],f32> loc(unknown)
  } loc("graph:main")
} loc(unknown)