"""Positions and signatures in the C API's function table.

Written by scripts/derive_ort_slots.py from onnxruntime_c_api.h. Do not edit.
"""

API_VERSION = 17

# name: the version that added it
LATER = {"SessionOptionsSetLoadCancellationFlag": 22}

# name: (slot, result, arguments)
SLOTS = {
    "GetErrorCode": (1, "int", "status"),
    "GetErrorMessage": (2, "text", "status"),
    "CreateSession": (7, "status", "ptr path ptr ptr"),
    "CreateSessionFromArray": (8, "status", "ptr ptr size ptr ptr"),
    "Run": (9, "status", "ptr ptr ptr ptr size ptr size ptr"),
    "CreateSessionOptions": (10, "status", "ptr"),
    "DisableMemPattern": (17, "status", "ptr"),
    "DisableCpuMemArena": (19, "status", "ptr"),
    "SetSessionLogSeverityLevel": (22, "status", "ptr int"),
    "SetSessionGraphOptimizationLevel": (23, "status", "ptr int"),
    "SessionGetInputCount": (30, "status", "ptr ptr"),
    "SessionGetOutputCount": (31, "status", "ptr ptr"),
    "SessionGetOverridableInitializerCount": (32, "status", "ptr ptr"),
    "SessionGetInputTypeInfo": (33, "status", "ptr size ptr"),
    "SessionGetOutputTypeInfo": (34, "status", "ptr size ptr"),
    "SessionGetOverridableInitializerTypeInfo": (35, "status", "ptr size ptr"),
    "SessionGetInputName": (36, "status", "ptr size ptr ptr"),
    "SessionGetOutputName": (37, "status", "ptr size ptr ptr"),
    "SessionGetOverridableInitializerName": (38, "status", "ptr size ptr ptr"),
    "CreateRunOptions": (39, "status", "ptr"),
    "RunOptionsSetTerminate": (46, "status", "ptr"),
    "CreateTensorAsOrtValue": (48, "status", "ptr ptr size int ptr"),
    "CreateTensorWithDataAsOrtValue": (49, "status", "ptr ptr size ptr size int ptr"),
    "GetTensorMutableData": (51, "status", "ptr ptr"),
    "GetStringTensorDataLength": (53, "status", "ptr ptr"),
    "GetStringTensorContent": (54, "status", "ptr ptr size ptr size"),
    "CastTypeInfoToTensorInfo": (55, "status", "ptr ptr"),
    "GetOnnxTypeFromTypeInfo": (56, "status", "ptr ptr"),
    "GetTensorElementType": (60, "status", "ptr ptr"),
    "GetDimensionsCount": (61, "status", "ptr ptr"),
    "GetDimensions": (62, "status", "ptr ptr size"),
    "GetSymbolicDimensions": (63, "status", "ptr ptr size"),
    "GetTensorTypeAndShape": (65, "status", "ptr ptr"),
    "AllocatorFree": (76, "status", "ptr ptr"),
    "AllocatorGetInfo": (77, "status", "ptr ptr"),
    "GetAllocatorWithDefaultOptions": (78, "status", "ptr"),
    "ReleaseEnv": (92, "void", "ptr"),
    "ReleaseStatus": (93, "void", "status"),
    "ReleaseSession": (95, "void", "ptr"),
    "ReleaseValue": (96, "void", "ptr"),
    "ReleaseRunOptions": (97, "void", "ptr"),
    "ReleaseTypeInfo": (98, "void", "ptr"),
    "ReleaseTensorTypeAndShapeInfo": (99, "void", "ptr"),
    "ReleaseSessionOptions": (100, "void", "ptr"),
    "CreateEnvWithGlobalThreadPools": (119, "status", "int text ptr ptr"),
    "DisablePerSessionThreads": (120, "status", "ptr"),
    "CreateThreadingOptions": (121, "status", "ptr"),
    "ReleaseThreadingOptions": (122, "void", "ptr"),
    "AddSessionConfigEntry": (130, "status", "ptr text text"),
    "SetGlobalIntraOpNumThreads": (147, "status", "ptr int"),
    "SetGlobalInterOpNumThreads": (148, "status", "ptr int"),
    "GetResizedStringTensorElementBuffer": (252, "status", "ptr size size ptr"),
    "SessionOptionsSetLoadCancellationFlag": (293, "status", "ptr bool"),
}
